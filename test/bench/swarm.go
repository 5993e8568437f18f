package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"safe-ipam/test/lab"
)

// cluster has both plugins on every node, whichever driver is measured.
func (b bench) cluster() (_ *lab.Swarm, on string) {
	s := lab.NewSwarm(b, 3, 1, func(d *lab.Docker) { d.InstallBoth() }).Init("")
	return s, " on Docker " + s.Leader().Docker("version --format {{.Server.Version}}")
}

func (b bench) tasks() {
	s, on := b.cluster()
	leader := s.Leader()
	start := func(network, driver string) trial {
		leader.Docker("network create --driver overlay --ipam-driver", driver, network)
		return func() time.Duration {
			took := b.timed(func() error {
				leader.Service("web", "--replicas 100 --network "+network)
				lab.Await(b, "100 tasks", func() bool {
					return strings.Count(leader.Get("/tasks", time.Minute).Stdout, `"State":"running"`) == 100
				})
				return nil
			})
			leader.Docker("service rm web")
			for _, d := range s.Nodes {
				lab.Await(b, "the tasks to go", func() bool { return d.Docker("ps --all --quiet") == "" })
			}
			lab.Await(b, "their records to go", func() bool { return strings.TrimSpace(leader.Get("/tasks", time.Minute).Stdout) == "[]" })
			return took
		}
	}
	b.ratio("Starting 100 tasks"+on+", plugin over Swarm's own driver", 1.10, 5, start("ours", lab.PluginName), start("own", "default"))
}

func (b bench) failover() {
	var on string
	// The two clusters take turns to exist, for there are too few cores for both.
	measure := func(driver string) (whole, elected time.Duration) {
		lab.Scope(b, func(t lab.T) {
			var s *lab.Swarm
			s, on = bench{t, b.missed}.cluster()
			leader := s.Leader()
			for i := range 200 {
				leader.Docker("network create --driver overlay --ipam-driver", driver, fmt.Sprint("n", i))
				leader.Service(fmt.Sprint("s", i), fmt.Sprint("--replicas 0 --network n", i))
			}
			var afterElection []time.Duration
			whole = medians(5, func() time.Duration {
				whole, elected := b.failOver(s)
				afterElection = append(afterElection, elected)
				return whole
			})[0]
			slices.Sort(afterElection)
			elected = afterElection[len(afterElection)/2]
		})
		return whole, elected
	}
	ours, oursElected := measure(lab.PluginName)
	own, ownElected := measure("default")
	b.row("A failover with 200 overlays"+on+", likewise",
		fmt.Sprintf("%s over %s; after the election, %s over %s", ms(ours), ms(own), ms(oursElected), ms(ownElected)),
		float64(ours)/float64(own), 1.25, "")
}

// failOver returns the time until a new task runs: from the leader's death, and from the next one's election.
func (b bench) failOver(s *lab.Swarm) (whole, elected time.Duration) {
	const won = "became leader at term"
	old := s.Leader()
	others := slices.Clone(s.Nodes[:3])
	wins := map[*lab.Docker]int{}
	others = slices.DeleteFunc(others, func(d *lab.Docker) bool { return d == old })
	for _, d := range others {
		wins[d] = strings.Count(d.Daemon.Log(), won)
	}
	death, i := time.Now(), -1
	old.Daemon.Stop(syscall.SIGKILL)
	lab.Await(b, "an election", func() bool {
		i = slices.IndexFunc(others, func(d *lab.Docker) bool { return strings.Count(d.Daemon.Log(), won) > wins[d] })
		return i >= 0
	})
	election, leader := time.Now(), others[i]
	node := "node.id==" + leader.Docker("info --format {{.Swarm.NodeID}}")
	leader.Service("probe", "--network n199 --constraint "+node)
	lab.Await(b, "a task", func() bool { return len(leader.Tasks("probe")) == 1 })
	whole = time.Since(death)
	elected = time.Since(election)

	leader.Docker("service rm probe")
	old.StartDaemon()
	s.AwaitManagers(old)
	return whole, elected
}

// replay plays a new leader that has led before, on a driver's socket.
func (b bench) replay() {
	const overlays, each = 200, 250
	h, _ := b.lanHost()
	p := h.Serve()
	took := medians(5, func() time.Duration {
		return b.timed(func() error {
			lab.Must(b, p.Greet())
			ids := make([]string, overlays)
			subnets := make([]netip.Prefix, overlays)
			for i := range ids {
				var err error
				ids[i], subnets[i], err = p.Overlay(fmt.Sprintf("10.79.%d.0/24", i), fmt.Sprintf("10.79.%d.1", i))
				lab.Must(b, err)
			}
			for i, id := range ids {
				for n, addr := 0, subnets[i].Addr().Next().Next(); n < each; n, addr = n+1, addr.Next() {
					if _, err := p.RequestAddress(id, addr.String()); err != nil {
						return err
					}
				}
			}
			return nil
		})
	})[0]
	b.row("A replay of 200 overlays and 50,000 addresses, at the socket", "", took.Seconds(), 15, " s")
}
