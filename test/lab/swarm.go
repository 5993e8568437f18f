package lab

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

// A Swarm is a cluster of private daemons on one LAN.
type Swarm struct {
	T      T
	Router *Host
	// Nodes has the managers first.
	Nodes    []*Docker
	managers int
	cables   int
}

// NewSwarm starts the daemons, and lets prepare have each before the Swarm is made.
func NewSwarm(t T, managers, workers int, prepare func(*Docker)) *Swarm {
	t.Helper()
	s := &Swarm{T: t, Router: NewHost(t), managers: managers}
	s.Router.IP("link add lan up type bridge", "addr add "+RouterAddr+"/24 dev lan", "addr add "+Beyond+" dev lo")
	for i := range managers + workers {
		h := NewHost(t)
		s.connect(h, i)
		s.Nodes = append(s.Nodes, h.StartDocker())
		prepare(s.Nodes[i])
	}
	return s
}

func nodeAddr(i int) string {
	return fmt.Sprint("192.168.1.", 20+i)
}

func (s *Swarm) connect(h *Host, i int) {
	s.T.Helper()
	s.cables++ // The kernel may still be removing an earlier one.
	port := fmt.Sprint("port", s.cables)
	h.Cable("eth0", s.Router, port)
	s.Router.IP("link set " + port + " master lan")
	h.IP(fmt.Sprintf("link set eth0 address 02:00:00:00:01:%02x", i), "addr add "+nodeAddr(i)+"/24 dev eth0",
		"route add default via "+RouterAddr)
}

// Init makes the Swarm, with these flags, and joins all nodes.
func (s *Swarm) Init(flags string) *Swarm {
	s.T.Helper()
	first := s.Nodes[0]
	first.Docker("swarm init --advertise-addr " + nodeAddr(0) + " " + flags)
	for i := 1; i < len(s.Nodes); i++ {
		token := first.Docker("swarm join-token --quiet", map[bool]string{true: "manager", false: "worker"}[i < s.managers])
		s.Nodes[i].Docker("swarm join --advertise-addr", nodeAddr(i), "--token", token, nodeAddr(0))
	}
	return s
}

// Leader waits for a manager that says it leads.
func (s *Swarm) Leader() (leader *Docker) {
	s.T.Helper()
	Await(s.T, "a leader", func() bool {
		i := slices.IndexFunc(s.Nodes[:s.managers], func(d *Docker) bool {
			return d.isOn() && !d.Daemon.Exited() && d.TryDocker("node inspect self --format {{.ManagerStatus.Leader}}").String() == "true"
		})
		if i >= 0 {
			leader = s.Nodes[i]
		}
		return i >= 0
	})
	return leader
}

// AwaitManagers waits until a manager sees that all of them are in touch.
func (s *Swarm) AwaitManagers(d *Docker) {
	s.T.Helper()
	Await(s.T, "the managers", func() bool {
		return strings.Count(d.TryDocker("node ls --format {{.ManagerStatus}}").Stdout, "Reachable") == s.managers-1
	})
}

// PowerOn boots nodes that were powered off, all at once, since a manager's start waits for the others.
func (s *Swarm) PowerOn(nodes ...*Docker) {
	s.T.Helper()
	var wg sync.WaitGroup
	for _, d := range nodes {
		d.Reboot()
		s.connect(d.Host, slices.Index(s.Nodes, d))
		wg.Go(func() { d.TryDaemon() })
	}
	wg.Wait()
}

// Change repeats a command until the Swarm takes it. A manager refuses a change that crosses one
// of its own: an update of a service that it has just written, or the removal of a network whose
// tasks it has yet to end. Even docker stack rm does not wait for that.
func (s *Swarm) Change(line string) {
	s.T.Helper()
	Await(s.T, "docker "+line, func() bool {
		result := s.Leader().TryDocker(line)
		if result.Status != 0 {
			s.T.Logf("%s", result)
		}
		return result.Status == 0
	})
}

// Service creates one whose tasks idle, and does not wait for them.
func (d *Docker) Service(name, flags string) {
	d.T.Helper()
	d.Docker(fmt.Sprintf("service create --detach --no-resolve-image --stop-signal KILL --restart-delay 1s --name %s %s %s sleep 86400",
		name, flags, Image))
}

// Tasks returns the ids of the containers that run a service's tasks on this node.
func (d *Docker) Tasks(service string) []string {
	d.T.Helper()
	return strings.Fields(d.Docker("ps --quiet --filter label=com.docker.swarm.service.name=" + service))
}

// AwaitTasks waits until a service has n running tasks, and wants no other.
func (s *Swarm) AwaitTasks(service string, n int) {
	s.T.Helper()
	Await(s.T, fmt.Sprint(n, " tasks of ", service), func() bool {
		states := s.Leader().TryDocker("service ps --filter desired-state=running --format {{.CurrentState}}", service)
		return states.Status == 0 && strings.Count(states.Stdout, "Running") == n && strings.Count(states.Stdout, "\n") == n
	})
}
