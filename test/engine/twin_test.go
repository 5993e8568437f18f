package engine_test

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/protect"
	"safe-ipam/test/lab"
)

var (
	twinFrom  = flag.Int("twin.from", 1, "the first seed of TestTwins")
	twinSeeds = flag.Int("twin.seeds", 3, "how many seeds TestTwins runs")
)

// TestTwins gives a bare host and a protected one the same ordinary events. After each, whatever works on the
// bare host must work on the protected one, and whatever its firewall blocks must be blocked there too.
func TestTwins(t *testing.T) {
	t.Parallel()
	for seed := *twinFrom; seed < *twinFrom+*twinSeeds; seed++ {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			parallel(t)
			(&twins{T: t, random: rand.New(rand.NewPCG(uint64(seed), 34)), used: &cidr.Set{}, given: &cidr.Set{}}).run()
		})
	}
}

type twins struct {
	*testing.T
	random          *rand.Rand
	bare, protected site
	router          string // the address of each one's
	presumesLAN     bool
	firewalls       []string

	projects []app
	made     int
	vpn      string // the one that is up, if any
	// used holds what the VPNs have claimed so far, and given what the bare Docker has chosen so far.
	used, given *cidr.Set
	// started says that protect has run. Until the restart that is pending, Docker has its default pools.
	started, pending bool
	// madeWhilePending counts the networks that have got one of those pools' large blocks since protect.
	madeWhilePending int
}

// An app is a project. It has a network, and may have a container that publishes a port.
type app struct {
	name, pin string
	port      int
	// madeUnder is the VPN that was up when its network was made.
	madeUnder string
}

const (
	// quickly is how long a connection may take that is not known to work, and surely how long one may take that must.
	quickly = 500 * time.Millisecond
	surely  = 30 * time.Second
)

func draw[V any](random *rand.Rand, choices ...V) V {
	return choices[random.IntN(len(choices))]
}

func (w *twins) both(do func(site)) {
	do(w.bare)
	do(w.protected)
}

func (w *twins) run() {
	address := draw(w.random, "192.168.1.20/24", "192.168.178.20/24", "172.31.1.20/20", "10.0.0.5/24", "172.20.5.10/24", "10.40.1.20/16",
		"198.51.100.20/24")
	liveRestore := draw(w.random, "--live-restore=false", "--live-restore=false", "--live-restore=true")
	w.Logf("the host is %s, with %s", address, liveRestore)
	w.bare, w.protected = newSite(w, address, liveRestore), newSite(w, address, liveRestore)
	w.router, w.presumesLAN = netip.MustParsePrefix(address).Masked().Addr().Next().String(), strings.HasPrefix(address, "192.168.")
	for range w.random.IntN(3) {
		firewall := draw(w.random, slices.Sorted(maps.Keys(firewalls))...)
		w.Logf("it has the firewall %s", firewall)
		w.firewalls = append(w.firewalls, firewall)
		w.both(func(s site) { s.raise(firewall) })
	}
	if w.random.IntN(2) == 0 {
		w.start(app{name: "bridge", port: 8000})
	}
	projects := draw(w.random, 0, 1, 2, 3, 6, 13, 14, 15, 22, 30)
	for i := range projects {
		w.up(w.newProject(i == 0 || i == projects-1))
	}
	if w.random.IntN(5) == 0 {
		w.switchVPN()
	}
	if w.random.IntN(3) == 0 {
		w.addOddRoute()
	}
	w.protect()
	w.compare()

	events := []func(){
		w.upOne, w.upOne, w.upSeveral, w.downOne, w.downAndUp, w.downAndUp, w.switchVPN, w.switchVPN, w.switchVPN, w.restart, w.killAgent,
		w.addOddRoute,
	}
	for i := 0; i < 10 && !w.Failed(); i++ {
		draw(w.random, events...)()
		w.compare()
	}
}

// protect protects one host, beside containers of every kind if it has a project for those.
func (w *twins) protect() {
	var p app
	var names []string
	if i := slices.IndexFunc(w.projects, func(p app) bool { return p.port != 0 && p.name != "bridge" }); i >= 0 {
		p = w.projects[i]
		names = w.startKinds(p)
	}
	before := takeCensus(w.protected.Docker)
	args := append([]string{"protect", "--json", "--yes"}, draw(w.random, nil, []string{"--restart"}, []string{"--restart"})...)
	r := w.protected.CLI(args...)
	// Under some VPNs there are no pools to give. That must be said, and must leave the host as it was.
	if r.Status == 2 && w.vpn != "" && strings.Contains(r.Stderr, "nothing was changed") {
		lab.Equal(w, "what a refused run has installed", w.protected.Docker.Docker("plugin ls -q"), "")
		w.switchVPN()
		r = w.protected.CLI(args...)
	}
	result := lab.JSON[protect.Result](w, r)
	w.Logf("%s: %s", args, states(result))
	if result.Has(protect.Failed) {
		w.Fatalf("%s", r)
	}
	w.started = true
	w.pending = !strings.Contains(states(result), "restart:done")
	w.checkKinds(p, names, before, slices.Contains(args, "--restart"))
}

func (w *twins) newProject(withContainer bool) app {
	w.made++
	p := app{name: fmt.Sprint("p", w.made)}
	if w.random.IntN(5) == 0 { // These are from published Compose files.
		p.pin = draw(w.random, "172.22.1.0/24", "172.28.0.0/16", "172.25.0.0/24", "172.16.238.0/24", "10.5.0.0/16", "192.168.203.0/24")
	}
	if withContainer {
		p.port = 8000 + w.made
	}
	return p
}

func (w *twins) upOne() {
	w.up(w.newProject(true))
}

func (w *twins) upSeveral() {
	for range 6 {
		w.up(w.newProject(false))
	}
}

// up makes a project on both hosts, or on neither.
func (w *twins) up(p app) {
	create := "network create " + p.name
	if p.pin != "" {
		create += " --subnet " + p.pin
	}
	if w.bare.TryDocker(create).Status != 0 {
		w.Logf("%s fails on the bare host", create)
		return
	}
	subnet := w.bare.Subnet(p.name)
	if p.pin == "" {
		w.given.Add(subnet)
	}
	// The agent has 2 s to follow the host, and this machine may be slow.
	var r lab.Result
	made := eventually(func(try int) bool {
		if try == 1 {
			w.Logf("%s is tried again after: %s", create, r)
		}
		r = w.protected.TryDocker(create)
		return r.Status == 0 || w.mayLackRoom(p) != ""
	})
	switch {
	case !made:
		w.Fatalf("%s gives %s on the bare host, and on the protected one: %s\n%s", create, subnet, r, w.describe())
	case r.Status != 0:
		w.Logf("allowed: %s fails, since %s", create, w.mayLackRoom(p))
		w.bare.Docker.Docker("network rm", p.name)
	default:
		if w.pending {
			w.madeWhilePending++
		}
		if w.started {
			w.Logf("%s gives %s and %s", create, subnet, w.protected.Subnet(p.name))
		}
		w.start(p)
	}
}

func eventually(done func(try int) bool) bool {
	for try, deadline := 0, time.Now().Add(surely); time.Now().Before(deadline); try++ {
		if done(try) {
			return true
		}
		time.Sleep(100 * time.Millisecond)
	}
	return false
}

func (w *twins) start(p app) {
	p.madeUnder = w.vpn
	if w.projects = append(w.projects, p); p.port != 0 {
		w.both(func(s site) {
			s.Docker.Docker(fmt.Sprintf(
				"run --detach --restart always --stop-signal KILL --name %s --network %[1]s --publish %d:80 %s nc -ll -p 80 -e true",
				p.name, p.port, lab.Image))
		})
	}
}

// down removes a project, if there is any.
func (w *twins) down() (p app, found bool) {
	removable := slices.DeleteFunc(slices.Clone(w.projects), func(p app) bool { return p.name == "bridge" })
	if len(removable) == 0 {
		return p, false
	}
	p = draw(w.random, removable...)
	w.Logf("%s goes down", p.name)
	w.projects = slices.DeleteFunc(w.projects, func(other app) bool { return other == p })
	w.both(func(s site) {
		if p.port != 0 {
			s.Docker.Docker("rm --force", p.name)
		}
		s.Docker.Docker("network rm", p.name)
	})
	return p, true
}

func (w *twins) downOne() {
	w.down()
}

func (w *twins) downAndUp() {
	if p, found := w.down(); found {
		p.port = cmp.Or(p.port, 9000+w.random.IntN(10000))
		w.up(p)
	}
}

func (w *twins) switchVPN() {
	name, verb := w.vpn, "del"
	if w.vpn = ""; name == "" {
		name, verb = draw(w.random, slices.Sorted(maps.Keys(vpns))...), "add"
		w.vpn = name
	}
	w.Logf("VPN %s: %s", name, verb)
	w.both(func(s site) { vpns[name].change(s.Host, verb) })
	w.used.Merge(cidr.SetOf(vpns[name].claims()...))
	if claims := vpns[name].claims(); w.started && verb == "add" && claims != nil {
		w.protected.Client().AwaitHint(w, claims[0].String()) // Nobody's VPN is up for only a moment.
	}
}

func (w *twins) restart() {
	w.Logf("dockerd is restarted")
	w.bare.Restart(syscall.SIGTERM)
	w.protected.Stop(syscall.SIGTERM)
	if !w.protected.TryDaemon() {
		w.Fatalf("dockerd does not start on the protected host\n%s", w.protected.Run("ip", "route"))
	}
	w.protected.AwaitAgent()
	w.pending = w.pending && !daemonFile(w.protected.Host).Has("default-address-pools")
}

// killAgent leaves it to dockerd to start it again, which may give up on a plugin that is killed twice.
func (w *twins) killAgent() {
	w.Logf("the agent is killed")
	w.protected.Managed(lab.AgentName).Signal(syscall.SIGKILL)
	w.up(w.newProject(true))
	eventually(func(int) bool {
		_ = w.protected.TryDocker("plugin enable", lab.AgentName)
		return w.protected.CLI("metrics").Stderr == "" && strings.Contains(w.protected.Run("ps", "-e", "-o", "args"), "safe-ipam agent")
	})
}

const unreached = "is not reached from outside"

// compare tries on both hosts all that a container does.
func (w *twins) compare() {
	for _, p := range w.projects {
		if p.port == 0 {
			continue
		}
		bare, protected := w.bare.Running(p.name), w.protected.Running(p.name)
		for what, to := range map[string]string{"the host": w.bare.addr, "the outside": lab.Beyond} {
			if bare.Connects(to, lab.EchoPort, quickly) && !protected.Connects(to, lab.EchoPort, quickly) {
				w.differs(p, "does not reach "+what, func() bool { return protected.Connects(to, lab.EchoPort, quickly) })
			}
		}
		open := func(s site) bool { return s.router.Connects(lab.Beyond, s.addr, p.port, quickly) }
		switch onBare, onProtected := open(w.bare), open(w.protected); {
		case onBare && !onProtected:
			w.differs(p, unreached, func() bool { return open(w.protected) })
		case onProtected && !onBare:
			w.differs(p, "is open to outsiders", func() bool { return open(w.bare) })
		}
	}
}

// differs fails unless the design allows the difference, or it passes.
func (w *twins) differs(p app, how string, passes func() bool) {
	bare, protected := w.bare.Subnet(p.name), w.protected.Subnet(p.name)
	if why := w.mayDiffer(p, bare, protected, how == unreached); why != "" {
		w.Logf("allowed: %s on %s %s, since %s", p.name, protected, how, why)
	} else if !eventually(func(int) bool { return passes() }) {
		w.Errorf("%s on %s %s, unlike on %s of the bare host\n%s", p.name, protected, how, bare, w.describe())
	}
}

func (w *twins) describe() string {
	return w.protected.Run("ip", "route") + "\n" + w.protected.Try("cat", lab.DaemonJSON).String() + "\n" +
		w.protected.CLI("doctor").String()
}

// These are the differences that the design allows.

// shut returns the ranges that a protected host keeps Docker out of at any cost.
func (w *twins) shut() *cidr.Set {
	shut := cidr.SetOf(slices.DeleteFunc(vpns[w.vpn].claims(), func(p netip.Prefix) bool {
		return p.Bits() <= 12 || p.String() == "192.168.0.0/16"
	})...)
	if w.presumesLAN {
		shut.Add(netip.MustParsePrefix("192.168.0.0/17"))
	}
	return shut
}

// mayLackRoom says why a network may be refused that the bare host has made, if it may.
func (w *twins) mayLackRoom(p app) string {
	inShut := func(s site) int {
		return len(slices.DeleteFunc(bridgeSubnets(s.Docker), func(subnet netip.Prefix) bool { return !w.shut().Overlaps(subnet) }))
	}
	if p.pin == "" {
		switch full := strings.Contains(w.protected.CLI("doctor").Stdout, "[engine-pools-exhausted]"); {
		case full && w.pending && inShut(w.bare) > inShut(w.protected):
			return "Docker still has its default pools, and the bare one has used blocks that stay shut"
		case full && w.madeWhilePending >= 14:
			return "networks used up Docker's usual range before the restart, and the new pools with it, as doctor says"
		}
		return ""
	}
	for _, other := range bridgeSubnets(w.protected.Docker) {
		switch {
		case !other.Overlaps(netip.MustParsePrefix(p.pin)):
		case w.given.Overlaps(other):
			return fmt.Sprintf("a network has %s, and the bare Docker has put one there too", other)
		case w.isDisplaced():
			return fmt.Sprintf("a network has %s, in place of a range that is in use", other)
		case w.madeWhilePending > 0 && other.Bits() == 16 && w.given.Contains(other.Addr().Prev()):
			return fmt.Sprintf("a network has %s, the bare Docker's next block, in place of the pool that is kept for the restart", other)
		}
	}
	return ""
}

// isDisplaced reports whether the bare Docker has given out a subnet that the protected one avoids.
func (w *twins) isDisplaced() bool {
	return slices.ContainsFunc(w.given.Prefixes(), w.used.Overlaps) || slices.ContainsFunc(w.given.Prefixes(), w.shut().Overlaps)
}

// mayDiffer says why a network may fare otherwise than its twin, if it may.
func (w *twins) mayDiffer(p app, bare, protected netip.Prefix, isUnreached bool) string {
	usual := netip.MustParsePrefix("172.16.0.0/12")
	// Both Dockers put their networks in the usual range while they can, and /24s last longer there than /16s.
	bareHasLeft := usual.Overlaps(protected) && !usual.Overlaps(bare)
	switch {
	case bare == protected:
		return ""
	case bareHasLeft && isUnreached && slices.Contains(w.firewalls, "shut-dockers-range"):
		return "the bare Docker has left the range that the firewall shuts"
	case bareHasLeft && w.vpn == "company-table" && p.madeUnder != w.vpn:
		return "the bare Docker has left the range that a later VPN captures"
	case w.pending && w.isDisplaced() && !usual.Overlaps(protected):
		return "Docker still has its default pools, and has had to pass over some of their blocks"
	case w.used.Overlaps(bare) && strings.Contains(w.protected.CLI("doctor").Stdout, "[stale-reference]"):
		return fmt.Sprintf("%s hides a VPN's range, and doctor names the rule that is left behind", bare)
	}
	return ""
}
