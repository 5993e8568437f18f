package engine_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"safe-ipam/ipam/repair"
	"safe-ipam/test/lab"
)

var (
	firstSeed = flag.Uint64("parity.from", 1, "the first seed of TestParityWithTheBuiltInDriver")
	seeds     = flag.Uint64("parity.seeds", 1, "how many seeds it tries")
)

// A parity types each command twice on one dockerd: for the built-in driver with
// 100 in place of "@", and for ours with 101. So the two never meet.
type parity struct {
	d *lab.Docker
	*rand.Rand
	typed []string
}

const builtIn, ours = "100", "101"

func TestParityWithTheBuiltInDriver(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			d, _ := docker(t)
			p := &parity{d: d, Rand: rand.New(rand.NewPCG(seed, 0))}
			for range 80 {
				if p.step(); t.Failed() {
					t.Fatalf("after:\n%s", strings.Join(p.typed, "\n"))
				}
			}
			steps := lab.JSON[struct{ Steps []repair.Step }](t, d.CLI("repair", "--dry-run", "--json")).Steps
			if slices.ContainsFunc(steps, func(s repair.Step) bool { return s.Action == repair.Restore }) {
				t.Errorf("the plugin has lost something: %v", steps)
			}
			d.TryDocker("rm --force " + d.Docker("ps -aq"))
			d.Docker("network prune --force")
			lab.Equal(t, "held at the end", given(d), "")
		})
	}
}

func (p *parity) oneOf(choices ...string) string { return choices[p.IntN(len(choices))] }

// network returns the flags of the nth network. Pairs of them share a subnet.
func (p *parity) network(n int) string {
	subnet, parent := fmt.Sprintf("10.@.%d.", n/2), fmt.Sprint("--driver macvlan --opt parent=p@", n)
	half := fmt.Sprintf("--subnet %s0/28 --ip-range %[1]s%d/29 --gateway %[1]s%[3]d", subnet, n%2*8, n%2*8+1)
	return p.oneOf("", "", "", "--internal", parent, parent+" --ipam-opt network-driver=macvlan", addressless(p.d)) + " " + p.oneOf(
		"",
		half, half,
		"--subnet "+subnet+"0/29",
		"--subnet "+subnet+"5/28",
		"--subnet "+subnet+"0/28 --gateway "+subnet+p.oneOf("1", "7", "14", "15"),
		"--subnet "+subnet+"0/28 --aux-address a="+subnet+p.oneOf("1", "2", "3", "9"),
		"--subnet "+subnet+"0/28 --ip-range "+subnet+p.oneOf("0/30", "4/30", "12/30")+" --aux-address a="+subnet+p.oneOf("2", "5", "9"),
	) + " " + p.oneOf("", "", fmt.Sprintf("--ipv6 --subnet fd00:@:%d::/%s", n, p.oneOf("64", "125")),
		fmt.Sprintf("--subnet fd00:@:%d::/64", n))
}

// existing picks a network or a container, and returns its name and its number.
func (p *parity) existing(list, prefix string) (name string, n int, ok bool) {
	names := regexp.MustCompile(prefix+ours+`-\d`).FindAllString(p.d.Docker(list), -1)
	if slices.Sort(names); len(names) == 0 {
		return "", 0, false
	}
	name = p.oneOf(names...)
	return strings.Replace(name, ours, "@", 1), int(name[len(name)-1] - '0'), true
}

func (p *parity) step() {
	network, n, hasNetwork := p.existing("network ls --format {{.Name}}", "net")
	container, _, hasContainer := p.existing("ps -a --format {{.Names}}", "box")
	address := p.oneOf("", "", "", fmt.Sprintf("--ip 10.@.%d.%d", n/2, p.IntN(12)), fmt.Sprintf("--ip 10.@.%d.%d", n/2, 2+p.IntN(3)),
		fmt.Sprintf("--ip6 fd00:@:%d::%d", n, 1+p.IntN(6)))
	switch dice := p.IntN(100); {
	case dice < 18 || !hasNetwork:
		n = p.IntN(4)
		network = fmt.Sprint("net@-", n)
		p.d.IP(fmt.Sprintf("link set dev p%s%d up", builtIn, n), fmt.Sprintf("link set dev p%s%d up", ours, n))
		p.both("network create --ipam-driver DRIVER "+p.network(n)+" "+network, "network rm "+network)
	case dice < 26:
		for _, side := range []string{builtIn, ours} {
			p.d.TryDocker("rm --force " + p.d.Docker("ps -aq --filter network="+strings.Replace(network, "@", side, 1)))
		}
		p.both("network rm "+network, "")
	case dice < 55 || !hasContainer:
		container = fmt.Sprint("box@-", p.IntN(8))
		p.both("rm --force "+container, "")
		p.both(fmt.Sprintf("run --detach --stop-signal KILL --name %s --network %s %s %s sleep 999", container, network, address,
			lab.Image), "rm --force "+container)
	case dice < 80:
		p.both(p.oneOf("stop ", "start ", "start ", "restart ")+container, "rm --force "+container)
	case dice < 91:
		p.both("network connect "+address+" "+network+" "+container, "rm --force "+container)
	case dice < 97:
		p.both("network disconnect "+network+" "+container, "rm --force "+container)
	case dice < 99:
		p.typed = append(p.typed, "# restart the plugin")
		reconfigure(p.d, "LOG_LEVEL=info")
	default:
		p.typed = append(p.typed, "# restart the daemon")
		p.d.Restart(syscall.SIGTERM)
	}
}

// both types a command for each driver. If only one succeeds, undo evens them out.
func (p *parity) both(command, undo string) {
	try := func(command, side, driver string) lab.Result {
		return p.d.TryDocker(strings.NewReplacer("@", side, "DRIVER", driver).Replace(command))
	}
	theirs, mine := try(command, builtIn, "default"), try(command, ours, "safe-ipam")
	p.typed = append(p.typed, fmt.Sprintf("docker %s  # %d, %d", command, theirs.Status, mine.Status))
	inUse := p.addressesInUse()
	if theirs.Status == 0 && mine.Status != 0 && !excused(command, mine.Stderr, inUse) {
		p.d.T.Errorf("only the built-in driver does this: %s", mine)
	}
	if theirs.Status != 0 && mine.Status == 0 && !mayAccept(command, theirs.Stderr) {
		p.d.T.Errorf("only safe-ipam does this: %s", theirs)
	}
	if (theirs.Status == 0) != (mine.Status == 0) {
		try(undo, builtIn, "")
		try(undo, ours, "")
	}
}

// excused reports whether there is good cause to refuse what the built-in driver did.
func excused(command, refusal string, inUse map[string]bool) bool {
	// Ours gives fixed addresses out last, so containers can sit elsewhere than theirs.
	if taken := regexp.MustCompile(`address (\S+) is already in use in`).FindStringSubmatch(refusal); taken != nil {
		return inUse[taken[1]]
	}
	// A bridge on a LAN's subnet would hide that LAN, so a macvlan has to say what it is.
	untold := strings.Contains(refusal, "needs the IPAM option network-driver") && !strings.Contains(command, "network-driver")
	// This is dockerd's own rule. Docker 20.10 forgets it for the networks that it replays.
	return untold || strings.Contains(refusal, "networks with user configured subnets")
}

// addressesInUse returns those of our side, and fails if one has two users.
func (p *parity) addressesInUse() map[string]bool {
	inUse := map[string]bool{}
	type record struct {
		Containers map[string]struct{ IPv4Address, IPv6Address string }
		IPAM       struct {
			Config []struct{ AuxiliaryAddresses map[string]string }
		}
	}
	note := func(addresses ...string) {
		for _, address := range addresses {
			addr, _, _ := strings.Cut(address, "/")
			if inUse[addr] {
				p.d.T.Errorf("%s was given out twice", addr)
			}
			inUse[addr] = addr != ""
		}
	}
	for _, n := range lab.JSON[[]record](p.d.T, p.d.TryDocker("network inspect none "+p.d.Docker("network ls -q --filter name=net"+ours))) {
		for _, c := range n.Containers {
			note(c.IPv4Address, c.IPv6Address)
		}
		for _, config := range n.IPAM.Config {
			note(config.AuxiliaryAddresses["a"])
		}
	}
	return inUse
}

// mayAccept reports whether the manual says that safe-ipam does what the built-in driver has refused.
func mayAccept(command, refusal string) bool {
	isTaken := strings.Contains(refusal, "Address already in use")
	if !strings.HasPrefix(command, "network create") {
		// Ours gives fixed addresses out last, so one that is taken on their side can be free on ours.
		// If it is not, addressesInUse fails.
		return isTaken
	}
	// Networks on a LAN may share a subnet and its gateway.
	return strings.Contains(command, "network-driver=macvlan") && (isTaken || strings.Contains(refusal, "Pool overlaps"))
}
