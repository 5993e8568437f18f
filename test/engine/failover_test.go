package engine_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"safe-ipam/test/lab"
)

var failovers = flag.Int("swarm.failovers", 4, "how often TestSwarmUnderFaults takes the leader away")

// churn scales a service up and down by way of a manager, and checks Swarm's own records after each
// change, until the returned function is called.
func churn(t *testing.T, via *atomic.Pointer[lab.Docker], reachable *sync.RWMutex) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		checks := 0
		defer func() {
			if checks < *failovers {
				t.Errorf("Swarm's records were checked only %d times in %d failovers", checks, *failovers)
			}
		}()
		for i := 0; ctx.Err() == nil; i++ {
			reachable.RLock()
			via.Load().Try("timeout", "3", "docker", "service", "scale", "--detach", fmt.Sprint("web=", 2+i*5%8))
			doubled, err := doubledTask(via.Load())
			if err == nil { // There may be no leader just now.
				checks++
			}
			if doubled != "" {
				t.Errorf("two tasks have %s", doubled)
			}
			reachable.RUnlock()
			time.Sleep(time.Second)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	t.Cleanup(stop)
	return stop
}

// doubledTask returns an address that two live tasks have, if there is one. It fails if Swarm shows no address at all.
func doubledTask(manager *lab.Docker) (string, error) {
	var tasks []struct {
		Status              struct{ State string }
		NetworksAttachments []struct{ Addresses []string }
	}
	answer := manager.Get("/tasks", 3*time.Second)
	if err := json.Unmarshal([]byte(answer.Stdout), &tasks); err != nil {
		return "", fmt.Errorf("%w in: %s", err, answer)
	}
	seen := map[string]bool{}
	for _, task := range tasks {
		if slices.Contains([]string{"complete", "shutdown", "failed", "rejected", "orphaned"}, task.Status.State) {
			continue
		}
		for _, attachment := range task.NetworksAttachments {
			for _, addr := range attachment.Addresses {
				if seen[addr] {
					return addr, nil
				}
				seen[addr] = true
			}
		}
	}
	if len(seen) == 0 {
		return "", errors.New("no task has an address")
	}
	return "", nil
}

// settled scales the service to a size, and requires each driver to hold exactly what is in use.
func settled(s *lab.Swarm, when string) {
	t, leader := s.T, s.Leader()
	t.Helper()
	s.Change("service scale --detach web=5")
	s.AwaitTasks("web", 5)
	s.AwaitTasks("base", 4)
	// The gateway, two services, nine tasks and four load balancers.
	const all = 16
	var last string
	t.Cleanup(func() {
		if last != "" {
			t.Logf("%s: %s", when, last)
		}
	})
	lab.Await(t, "nothing to be leaked or doubled "+when, func() bool {
		used := strings.Fields(leader.Docker("service inspect --format {{range.Endpoint.VirtualIPs}}{{.Addr}}{{end}} web base"))
		for _, d := range s.Nodes {
			here := strings.Fields(d.TryDocker("network inspect app --format", "{{range .Containers}}{{.IPv4Address}} {{end}}").Stdout)
			used = append(used, here...)
			want := fmt.Sprint("[app] 10.79.255.192/26 ", map[bool]int{true: all, false: 1 + len(here)}[d == leader])
			if got := overlayUse(d); got != want {
				last = fmt.Sprintf("got %q, want %q; the node has %s\n%s", got, want, here, d.CLI("repair", "--dry-run"))
				return false
			}
		}
		slices.Sort(used)
		last = fmt.Sprint(used)
		return len(used) == all-1 && len(slices.Compact(used)) == all-1
	})
	last = ""
}

func TestSwarmUnderFaults(t *testing.T) {
	parallel(t)
	s := lab.NewSwarm(t, 3, 1, (*lab.Docker).InstallWithAgent).Init("")
	s.Leader().Docker(overlay + "--ipam-opt size=26 app") // So small that its addresses are used again and again.
	s.Leader().Service("base", "--mode global --network app")
	s.Leader().Service("web", "--network app")
	var (
		via       atomic.Pointer[lab.Docker]
		reachable sync.RWMutex
	)
	via.Store(s.Leader())
	stop := churn(t, &via, &reachable)

	// With three managers, the fourth leader has led before.
	for i := range *failovers {
		leader := s.Leader()
		reachable.Lock()
		via.Store(s.Nodes[(slices.Index(s.Nodes, leader)+1)%3])
		reachable.Unlock()
		if i%3 == 2 {
			leader.PowerOff()
			s.Leader()
			s.PowerOn(leader)
		} else {
			leader.Daemon.Stop(syscall.SIGKILL)
			s.Leader()
			leader.StartDaemon()
		}
		s.AwaitManagers(leader)
	}
	stop()
	settled(s, "after the failovers")

	leader := s.Leader()
	leader.CLI("repair").Expect(t, 0) // as its agent does within a minute of the election
	stop = churn(t, &via, &reachable)
	instance := func() string {
		activity, _ := leader.Client().Activity(context.Background())
		return activity.Instance
	}
	killed := instance()
	leader.Managed(lab.PluginName).Signal(syscall.SIGKILL)
	lab.Await(t, "the driver to be back", func() bool { return !slices.Contains([]string{killed, ""}, instance()) })
	former := "/run/docker/plugins/" + leader.Docker("plugin inspect --format {{.ID}}", lab.PluginName)
	leader.InstallBoth("--binary", variant(leader, 1))
	leader.Daemon.AwaitLog("answering the calls that were made during the upgrade")
	stop()
	lab.Equal(t, "the same leader", s.Leader(), leader)
	settled(s, "after a kill and an upgrade of the driver")
	lab.Await(t, "the old socket to go", func() bool { return leader.Try("test", "-e", former).Status != 0 })

	for _, d := range s.Nodes {
		d.PowerOff()
	}
	s.PowerOn(s.Nodes...)
	settled(s, "after a restart of the cluster")

	s.Leader().Docker("service rm web base")
	s.Change("network rm app")
	for _, d := range s.Nodes {
		lab.Await(t, "all to be released", func() bool { return given(d) == "" })
	}
}

// electedWithoutDriver returns the nodes of a Swarm whose leader came to lead while its driver was off, as it still is.
// Tasks that no node can run have addresses too, and cost nothing.
func electedWithoutDriver(t *testing.T) (leader, worker *lab.Docker) {
	parallel(t)
	s := lab.NewSwarm(t, 1, 1, (*lab.Docker).InstallWithAgent).Init("")
	leader, worker = s.Nodes[0], s.Nodes[1]
	leader.Docker(overlay + "app")
	leader.Service("web", "--network app --constraint node.role==worker")
	s.AwaitTasks("web", 1)
	leader.Service("idle", "--network app --replicas 12 --constraint node.labels.none==1")
	awaitPending(leader, 12)
	leader.Docker("plugin disable --force", lab.PluginName)
	leader.Restart(syscall.SIGTERM)
	s.Change("service scale --detach idle=24")
	return leader, worker
}

func awaitPending(leader *lab.Docker, n int) {
	leader.T.Helper()
	lab.Await(leader.T, "the tasks' addresses", func() bool {
		return strings.Count(leader.Docker("service ps --format {{.CurrentState}} idle"), "Pending") == n
	})
}

func TestALeaderWhoseDriverWasOff(t *testing.T) {
	leader, worker := electedWithoutDriver(t)
	// A task's, and the node's own.
	held := strings.Fields(worker.Docker("network inspect app --format", "{{range .Containers}}{{.IPv4Address}} {{end}}"))
	leader.Docker("plugin enable", lab.PluginName)
	awaitPending(leader, 24)
	doubled, err := doubledTask(leader)
	lab.Must(t, err)
	lab.Equal(t, "an address that two tasks have", doubled, "")
	others := leader.Docker("inspect --format {{.NetworksAttachments}}", strings.Fields(leader.Docker("service ps --quiet idle"))...) +
		leader.Docker("service inspect --format {{.Endpoint.VirtualIPs}} web idle")
	lab.Equal(t, "addresses on the worker", len(held), 2)
	lab.Omits(t, others, held...)
	lab.Await(t, "doctor to be content", func() bool { return leader.CLI("doctor").Status == 0 })
}

// With no repair before it, the driver cannot tell this replay from a sound one.
func TestAnAddressThatSwarmHasTwiceIsFound(t *testing.T) {
	leader, _ := electedWithoutDriver(t)
	leader.Docker("plugin disable", lab.AgentName)
	leader.Docker("plugin enable", lab.PluginName)
	leader.Docker("network create --driver bridge --scope swarm retry")
	lab.Await(t, "that network", func() bool { return leader.Docker("network inspect --format {{.Driver}} retry") != "" })
	leader.Docker("network rm retry")
	awaitPending(leader, 24)
	leader.Docker("plugin enable", lab.AgentName)
	leader.Daemon.AwaitLog("code=address-doubled network=app")
}
