package engine_test

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"safe-ipam/test/lab"
)

// nested returns a dockerd inside a container on 172.30.0.0/16, and a function
// that says whether it reaches the world. An outage must be awaited: any ARP from
// inside puts it off, and Docker 29 sends some in a container's first seconds.
func nested(t *testing.T) (inner *lab.Host, egress func() bool) {
	outer, _ := bareDocker(t)
	outer.Docker("network create --subnet 172.30.0.0/16 ci")
	outer.Container("job", "--network ci")
	inner = outer.Inside("job")
	return inner, func() bool {
		outer.IP("neigh flush all")
		return inner.Pings(lab.Beyond)
	}
}

func TestNestedPin(t *testing.T) {
	h, egress := nested(t)
	d := h.StartDocker()
	d.Install()
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 172.30.0.0/16 app").
		Expect(t, 1, "default gateway 172.30.0.1 (eth0)", "use 10.72.0.0/16, which is free")
	lab.Equal(t, "egress with safe-ipam", egress(), true)

	d.Docker("network create --subnet 172.30.0.0/16 app")
	lab.Await(t, "the outage with the built-in driver", func() bool { return !egress() })
}

func TestFourNestedLevels(t *testing.T) {
	t.Parallel()
	for _, pools := range []string{"", "10.200.0.0/20"} {
		t.Run("POOLS="+pools, func(t *testing.T) {
			d, _ := docker(t, "POOLS="+pools)
			var subnets []netip.Prefix
			for level := range 4 {
				if level > 0 {
					d = d.Inside("next").StartDocker("--bridge=none")
					d.Install("POOLS=" + pools)
				}
				subnet := d.Network("app", "")
				for _, outer := range subnets {
					if outer.Overlaps(subnet) {
						t.Fatalf("level %d got %s after %v", level, subnet, subnets)
					}
				}
				subnets = append(subnets, subnet)
				d.Container("next", "--network app")
			}
			lab.Equal(t, "egress from the innermost container", d.Reaches("next", lab.Beyond), true)
		})
	}
}

func TestSameAddressesAsTheBuiltInDriver(t *testing.T) {
	d, _ := docker(t)
	for _, c := range []struct {
		network string
		steps   []string // flags for a container, or "-N" to remove the Nth
	}{
		{
			"--subnet 10.9.0.0/24",
			[]string{"", "", "", "-1", "", "--ip 10.9.0.5", "", "--ip 10.9.0.5", "--ip 10.9.0.1", "--ip 10.9.1.1", "--ip 10.9.0.255"},
		},
		{"--subnet 10.9.0.0/24 --gateway 10.9.0.254 --aux-address a=10.9.0.2", []string{"", "", "--ip 10.9.0.2"}},
		{
			"--subnet 10.9.0.0/16 --ip-range 10.9.5.0/30 --aux-address a=10.9.1.1",
			[]string{"", "", "", "", "--ip 10.9.7.7", "--ip 10.9.1.1"},
		},
		{"--subnet 10.9.0.0/24 --ip-range 10.9.0.252/30 --gateway 10.9.0.1", []string{"", "", "", ""}},
		{"--subnet 10.9.0.0/30", []string{"", ""}},
		{"--subnet 10.9.0.0/24 --ipv6 --subnet fd09::/64", []string{"", "--ip6 fd09::99", ""}},
		{"--subnet 10.9.0.0/24 --ipv6 --subnet fd09::/64 --ip-range fd09::5:0/112 --gateway fd09::ff", []string{"", ""}},
		{"--subnet 10.9.0.0/31", []string{"", ""}},
		{"--subnet 10.9.0.7/32", []string{""}},
	} {
		run := func(driver string) (got []string) {
			if d.TryDocker("network create --ipam-driver "+driver+" "+c.network+" net").Status != 0 {
				return nil
			}
			for i, step := range c.steps {
				name := fmt.Sprint("c", i)
				switch {
				case len(step) == 2:
					d.Docker("rm --force c" + step[1:])
				case d.TryDocker("run -d --network net --name "+name+" "+step+" "+lab.Image+" sleep 999").Status != 0:
					got = append(got, "refused")
				default:
					got = append(got,
						d.Addresses(name)+" via "+d.Docker("inspect --format {{.NetworkSettings.Networks.net.Gateway}}", name))
				}
			}
			d.Docker("rm --force " + d.Docker("ps -aq"))
			d.Docker("network rm net")
			return got
		}
		builtIn, ours := run("default"), run("safe-ipam")
		// The built-in driver of Docker 20.10 has no /31 or /32.
		if builtIn == nil && isDocker20(d) && strings.Contains(c.network, "/3") {
			continue
		}
		if len(ours) == 0 {
			t.Errorf("%s was refused", c.network)
		}
		lab.Equal(t, c.network, strings.Join(ours, ", "), strings.Join(builtIn, ", "))
	}
	lab.Equal(t, "held at the end", given(d), "")
}

func TestAutomaticSizesAndIPv6(t *testing.T) {
	d, _ := docker(t, "POOLS=10.200.0.0/16 fd77::/48")
	d.Network("small", "--subnet 0.0.0.0/26")
	lab.Equal(t, "address in any /26", d.Container("ca", "--network small"), "10.200.0.2")
	d.Network("dual", "--ipv6 --ipam-opt size=20")
	lab.Equal(t, "dual stack", d.Container("cb", "--network dual"), "10.200.16.2 fd77::2")
	lab.Equal(t, "held", given(d), "10.200.0.0/26 10.200.16.0/20 fd77::/64")
	d.Container("cc", "--network dual")
	lab.Equal(t, "IPv6 between containers", d.Reaches("cc", "fd77::2"), true)
}

func TestMacvlanOnTheLAN(t *testing.T) {
	d, _ := docker(t)
	d.IP("addr add 192.168.1.2/24 dev eth0", "addr add 192.168.1.223/24 dev eth0", "route add 10.5.0.0/16 via 192.168.1.4")
	const lan = "--driver macvlan --opt parent=eth0 --subnet 192.168.1.0/24"
	d.TryDocker("network create --ipam-driver safe-ipam "+lan+" lan").Expect(t, 1, "network-driver=macvlan")

	d.Network("lan", lan+" --ipam-opt network-driver=macvlan --aux-address shim=192.168.1.223")
	lab.Equal(t, "first address", d.Container("ca", "--network lan"), "192.168.1.3")
	lab.Equal(t, "second address", d.Container("cb", "--network lan"), "192.168.1.5")
	lab.Equal(t, "reaches the router", d.Reaches("ca", lab.RouterAddr), true)
	lab.Equal(t, "reaches its sibling", d.Reaches("ca", "192.168.1.5"), true)
	for _, addr := range []string{lab.RouterAddr, lab.HostAddr, "192.168.1.4"} {
		d.TryDocker("run --rm --network lan --ip "+addr+" "+lab.Image+" true").Expect(t, 125, "address "+addr)
	}

	d.IP("link set dev eth1 up")
	d.Network("shared",
		"--driver macvlan --opt parent=eth1 --subnet 192.168.1.0/24 --gateway 192.168.1.1 --ipam-opt network-driver=macvlan")
	lab.Equal(t, "address on a second network", d.Container("cc", "--network shared"), "192.168.1.6")
	d.Docker("rm --force cc")
	d.Docker("network rm shared")
	lab.Equal(t, "address after it has gone", d.Container("cd", "--network lan"), "192.168.1.6")
}

func TestHundredNetworksAtOnce(t *testing.T) {
	d, _ := docker(t)
	var wg sync.WaitGroup
	for i := range 100 {
		wg.Go(func() {
			if r := d.TryDocker(fmt.Sprint("network create --ipam-driver safe-ipam n", i)); r.Status != 0 {
				t.Error(r)
			}
		})
	}
	wg.Wait()
	distinct := map[string]bool{}
	for _, subnet := range strings.Fields(d.Docker("network inspect --format {{range.IPAM.Config}}{{.Subnet}}{{end}} " +
		d.Docker("network ls -q --filter type=custom"))) {
		distinct[subnet] = strings.HasPrefix(subnet, "10.72.") && strings.HasSuffix(subnet, "/24")
		lab.Equal(t, subnet+" is a block of the first /16", distinct[subnet], true)
	}
	lab.Equal(t, "distinct subnets", len(distinct), 100)
}

func TestVPNRoutesThatTheEngineRejects(t *testing.T) {
	d, _ := docker(t, "POOLS=10.0.0.0/8 172.22.0.0/15")
	d.IP("route add 0.0.0.0/1 dev tun0")
	lab.Equal(t, "block outside the route", d.Network("first", "").String(), "172.22.2.0/24")
	d.Docker("network rm first")

	d.IP("route add 128.0.0.0/1 dev tun0")
	for _, pools := range []string{"10.0.0.0/8 172.22.0.0/15", "10.9.0.0/22"} {
		reconfigure(d, "POOLS="+pools)
		if r := d.Try("timeout", "30", "docker", "network", "create", "--ipam-driver", "safe-ipam", "app"); r.Status == 0 {
			d.Docker("network rm app") // Docker 29 does not count 0.0.0.0/1.
		} else {
			r.Expect(t, 1, "0.0.0.0/1 (tun0)", "--subnet 0.0.0.0/24")
		}
		lab.Equal(t, "leaked", given(d), "")
	}
	d.IP("route add 8.0.0.0/5 dev tun0")
	d.TryDocker("network create --ipam-driver safe-ipam app").Expect(t, 1, "8.0.0.0/5 (tun0)", "--subnet 0.0.0.0/24")
	d.Network("app", "--subnet 0.0.0.0/24")
	lab.Equal(t, "address by the way in", d.Container("web", "--network app"), "10.9.0.2")
}

// Nothing is sent to the address meanwhile, so only an announcement can bring the entries up to date. dropInvalidARP
// has the host's bridges drop ARP whose sender is a multicast or broadcast address, or zero, as a stricter kernel
// would.
const dropInvalidARP = `table bridge strict {
	chain out {
		type filter hook postrouting priority 0
		arp saddr ether & 01:00:00:00:00:00 == 01:00:00:00:00:00 drop
		arp saddr ether 00:00:00:00:00:00 drop
	}
}`

func TestNeighboursLearnANewMACAddress(t *testing.T) {
	d, _ := docker(t)
	d.Run("nft", dropInvalidARP)
	drivers := []string{"safe-ipam", "default"}
	if isBefore(d, "28") {
		drivers = drivers[:1] // dockerd announces nothing, since it makes a MAC address of the IPv4 one.
	}
	for i, driver := range drivers {
		addr := fmt.Sprintf("10.9.%d.9", i)
		d.Docker("network create --subnet", fmt.Sprintf("10.9.%d.0/24", i), "--ipam-driver", driver, "net-"+driver)
		d.Container(driver, "--network net-"+driver)
		for _, mac := range []string{"02:00:00:00:00:01", "02:00:00:00:00:02"} {
			d.CreateWithMAC("web", "net-"+driver, mac, fmt.Sprintf(`"IPAMConfig": {"IPv4Address": %q}`, addr))
			d.Docker("start web")
			if strings.HasSuffix(mac, "1") {
				d.Run("busybox", "ping", "-c", "1", addr)
				lab.Equal(t, "the first is reached", d.Reaches(driver, addr), true)
			}
			lab.Await(t, "the neighbours on "+driver+" to have "+mac, func() bool {
				return strings.Contains(d.Run("ip", "neigh", "show", addr), mac) &&
					strings.Contains(d.Docker("exec", driver, "ip", "neigh"), mac)
			})
			d.Docker("rm --force web")
		}
	}
}
