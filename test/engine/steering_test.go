package engine_test

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"safe-ipam/test/lab"
)

// subnets returns those of the networks whose names start so.
func subnets(d *lab.Docker, prefix string) (all []netip.Prefix) {
	for _, name := range strings.Fields(d.Docker("network ls --format {{.Name}} --filter name=^" + prefix)) {
		all = append(all, d.Subnet(name))
	}
	return all
}

func TestSteeringUnderLoadAndKills(t *testing.T) {
	d, router := bareDocker(t, "--default-address-pool=base=10.200.0.0/16,size=24")
	lan, peer := netip.MustParsePrefix("10.200.0.0/18"), "10.200.20.5"
	router.IP("addr add "+peer+" dev lo", "route add default via "+lab.HostAddr+" src "+peer,
		"route replace 192.168.1.0/24 dev lan src "+peer)
	router.EchoUDP()
	d.IP("route add " + lan.String() + " via " + lab.RouterAddr)
	d.Guard()
	agent := d.Managed(lab.AgentName)

	var wg sync.WaitGroup
	var done atomic.Int32
	impatient, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	results := make([]lab.Result, 50)
	for i := range results {
		wg.Go(func() {
			defer done.Add(1)
			results[i] = d.Post(map[bool]context.Context{true: impatient, false: context.Background()}[i%5 == 0], "/networks/create",
				strings.NewReader(fmt.Sprintf(`{"Name": "net%d"}`, i)))
		})
	}
	lab.Await(t, "the first create", func() bool { return done.Load() > 0 })
	lab.Contains(t, d.Steering(), "10.200.20.0/24")
	agent.Signal(syscall.SIGKILL)
	hangUp()
	for rounds := 0; rounds == 0 || done.Load() < 50; rounds++ {
		lab.Equal(t, "TOS values that got no answer", fmt.Sprint(d.LostTOS(peer)), "[]")
	}
	wg.Wait()
	lab.Await(t, "the routes to go", func() bool { return d.Steering() == "" })

	for i, r := range results {
		if i%5 != 0 && r.Status != http.StatusCreated {
			lab.Contains(t, r.String(), "removed again")
		}
	}
	lab.Await(t, "no network on the LAN", func() bool {
		return !strings.Contains(d.Run("ip", "route", "show", "root", lan.String()), "br-")
	})
	names := strings.Fields(d.Docker("network ls --format {{.Name}}"))
	for i, r := range results {
		if name := fmt.Sprint("net", i); i%5 != 0 {
			lab.Equal(t, name+" exists", slices.Contains(names, name), r.Status == http.StatusCreated)
		}
	}
	for _, subnet := range subnets(d, "net") {
		lab.Equal(t, subnet.String()+" is on the LAN", subnet.Overlaps(lan), false)
	}

	// The new agent steers too. Left alone, every dockerd would take a block under one of these routes next.
	d.IP("route add 10.200.64.0/18 via "+lab.RouterAddr, "route add 10.200.128.0/18 via "+lab.RouterAddr)
	d.Docker("network create after")
	lab.Equal(t, "the block after the kill", d.Subnet("after").String(), "10.200.192.0/24")
}

// Another authorization plugin holds dockerd between the guard's answer and the create.
func TestSteeringRoutes(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	router := h.Connect()
	router.IP("addr add 10.200.0.5 dev lo", "route replace 192.168.1.0/24 dev lan src 10.200.0.5")
	router.EchoUDP()
	var mu sync.Mutex // guards meanwhile, and the variables that meanwhile writes
	var meanwhile func()
	setMeanwhile := func(f func()) {
		mu.Lock()
		defer mu.Unlock()
		meanwhile = f
	}
	h.ServeAuthorizer("after", func(_, uri string) {
		if !strings.HasSuffix(uri, "/networks/create") {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		if f := meanwhile; f != nil {
			meanwhile = nil
			f()
		}
	})
	p, agent := h.Serve(), h.Agent()
	d := h.StartDocker("--bridge=none", "--default-address-pool=base=10.200.0.0/22,size=24", "--authorization-plugin=safe-ipam-agent",
		"--authorization-plugin=after")
	agent.AwaitLog(lab.AgentReady)
	create := func(name string, f func()) lab.Result {
		setMeanwhile(f)
		defer setMeanwhile(nil)
		return d.TryDocker("network create", name)
	}
	steered := func(name string) (routes string) {
		create(name, func() { routes = h.Steering() }).Expect(t, 0)
		lab.Equal(t, "routes left", h.Steering(), "")
		d.Docker("network rm", name)
		return routes
	}

	d.Docker("network create --subnet 10.200.3.0/24 old")
	lab.Equal(t, "routes with nothing to avoid", steered("plain"), "")

	h.IP("route add 10.200.0.0/28 via "+lab.RouterAddr, "route add 10.200.1.0/24 via "+lab.RouterAddr)
	p.AwaitHint(t, "10.200.1.0/24")
	h.IP("route del 10.200.1.0/24")
	create("first", func() {
		lab.Equal(t, "routes for an obstacle and a hint", h.Steering(), "10.200.0.0/24 10.200.1.0/24 10.200.3.0/24")
		h.CLI("check", "10.200.0.128/25").Expect(t, 0)
		h.AwaitSample(p.Client)
		lab.Omits(t, strings.Join(p.AwaitHint(t, "10.200.1.0/24"), " "), "10.200.0.0/24")
		// This comes last, since its flows are remembered as that very range.
		lab.Equal(t, "TOS values that got no answer", fmt.Sprint(h.LostTOS("10.200.0.5")), "[]")
	}).Expect(t, 0)
	lab.Equal(t, "the one clean block", d.Subnet("first").String(), "10.200.2.0/24")
	lab.Equal(t, "routes when only the hint is left", steered("second"), "10.200.0.0/24 10.200.2.0/24 10.200.3.0/24")
	lab.Contains(t, agent.Log(), "too few blocks that are clear of")

	// The routes outlast a crash for as long as the create needs them.
	create("crashed", func() {
		agent.Stop(syscall.SIGKILL)
		agent = h.Agent()
	}).Expect(t, 0)
	lab.Equal(t, "the block after a crash", d.Subnet("crashed").String(), "10.200.1.0/24")
	lab.Await(t, "the routes to go", func() bool { return h.Steering() == "" })

	// If steering is defeated, the network does not stay.
	d.Docker("network rm crashed")
	create("defeated", func() { h.IP("route flush proto 213", "route add 10.200.1.0/24 dev eth0") }).
		Expect(t, 1, "network defeated: subnet 10.200.0.0/24 overlaps the route 10.200.0.0/28 (eth0)", "removed again")
	lab.Omits(t, d.Docker("network ls"), "defeated")
}

// Docker 29 hides its pools after a reload, and loses its place in a route with another inside.
func TestSteeringWithUnknownPools(t *testing.T) {
	d, _ := bareDocker(t, "--bridge=none", "--default-address-pool=base=10.200.0.0/16,size=24")
	if !isBefore(d, "27") && isBefore(d, "29.3") {
		t.Skip("with pools of its own, this engine is never reloaded")
	}
	d.IP("route add 10.200.0.0/17 via "+lab.RouterAddr, "addr add 10.200.1.1/24 dev eth1")
	d.Docker("network create --driver macvlan --opt parent=eth0 --subnet 10.200.70.0/24 lan")
	d.Guard()
	d.Docker("network create known")
	d.InstallBoth("--binary", variant(d, 1))
	status := d.CLI("guard", "status").Expect(t, 0)
	lab.Equal(t, "the pools are hidden", strings.Contains(status.Stdout, "does not show its address pools"), !isDocker20(d))
	d.Docker("network create unknown")
	lab.Equal(t, "subnets", d.Subnet("known").String()+" "+d.Subnet("unknown").String(), "10.200.128.0/24 10.200.129.0/24")
}

// Of creates that come at once, those for which no clean block is left get a remembered one.
func TestSteeringLeavesRoomForAll(t *testing.T) {
	d, _ := bareDocker(t, "--bridge=none", "--default-address-pool=base=10.200.0.0/21,size=24")
	d.IP("route add 10.200.0.0/22 via " + lab.RouterAddr)
	d.Guard()
	d.Client().AwaitHint(t, "10.200.0.0/22")
	d.IP("route del 10.200.0.0/22")
	var wg sync.WaitGroup
	for i := range 8 {
		wg.Go(func() { lab.Contains(t, d.Create(fmt.Sprintf(`{"Name": "net%d"}`, i)).String(), `"Id"`) })
	}
	wg.Wait()
}
