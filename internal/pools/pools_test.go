package pools

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

func prefixes(list string) []netip.Prefix {
	parsed, _ := cidr.ParseList(list)
	return parsed
}

// siteOn returns one whose host has an address in a subnet.
func siteOn(lan, pools string) Site {
	s := Site{Steered: true, Space: ipam.Space{Pools: settings.Parse(settings.Raw{settings.Pools: pools}).Pools, Uplinks: prefixes(lan)}}
	s.use(lan)
	if host.LANRange().Overlaps(s.Uplinks[0]) {
		s.Presumed = []netip.Prefix{host.LANRange()}
	}
	return s
}

func (s *Site) use(list string) {
	for _, p := range prefixes(list) {
		s.Used, s.Near = append(s.Used, p), append(s.Near, cidr.Neighbourhood(p))
	}
}

func TestChoices(t *testing.T) {
	const (
		home    = "192.168.1.0/24"
		usual   = "172.18.0.0/16 172.19.0.0/16 172.20.0.0/16 172.21.0.0/16"
		away    = "10.73.0.0/16 10.74.0.0/16 10.75.0.0/16 10.76.0.0/16"
		reserve = " 192.168.224.0/19"
		company = "10.0.0.0/8 172.16.0.0/12"
	)
	routed := func(list string) func(*Site) { return func(s *Site) { s.Routed = prefixes(list) } }
	for name, c := range map[string]struct {
		lan, pools string
		change     func(*Site)
		want       string
	}{
		"home": {lan: home, want: usual + reserve},
		"aws":  {lan: "172.31.0.0/20", want: usual + reserve},
		"wsl2": {lan: "172.28.64.0/20", want: away + reserve},
		"referenced": {
			lan:    "172.19.5.0/24",
			change: func(s *Site) { s.Stay = host.DockerRange() },
			want:   "172.18.0.0/16 172.20.0.0/16 172.21.0.0/16 172.22.0.0/16" + reserve,
		},
		"six networks": {
			lan:    "10.0.0.0/24",
			change: func(s *Site) { s.Networks = prefixes("172.18.0.0/15 172.20.0.0/14") },
			want:   usual + " 172.22.0.0/16 172.23.0.0/16 172.24.0.0/16" + reserve,
		},
		"lan on top":    {lan: "192.168.250.0/24", want: usual + " 192.168.192.0/19"},
		"172 is routed": {lan: home, change: routed("172.16.0.0/12"), want: away + reserve},
		"only the spare": {lan: home, change: func(s *Site) { s.use("172.18.0.0/15 172.20.0.0/14 172.24.0.0/13") },
			want: "172.16.128.0/17" + reserve},
		"company vpn":           {lan: home, change: routed(company), want: "192.168.128.0/17 172.18.0.0/16"},
		"company vpn, no agent": {lan: home, change: func(s *Site) { routed(company)(s); s.Steered = false }, want: "192.168.128.0/17"},
		"company vpn, allow list": {lan: home, change: func(s *Site) {
			routed(company)(s)
			s.Firewall.OnlyDockerRange = &host.FirewallRule{}
		},
			want: usual + reserve},
		"all is routed": {
			lan:    home,
			change: func(s *Site) { routed(company + " 192.168.0.0/16")(s); s.Steered = false },
			want:   "198.18.0.0/16 198.19.0.0/16",
		},
		"all is routed, ufw": {
			lan: home, change: func(s *Site) { routed(company + " 192.168.0.0/16")(s); s.Firewall.SinglesOut = "a rule" },
		},
		"exit node":    {lan: "10.0.0.0/24", change: func(s *Site) { s.Captured = host.Summaries() }, want: usual + reserve},
		"issued range": {lan: home, pools: "base=10.180.0.0/20,size=26", want: "10.180.0.0/20"},
		"named 172":    {lan: home, pools: "172.16.0.0/12", want: usual},
	} {
		s := siteOn(c.lan, c.pools)
		if c.change != nil {
			c.change(&s)
		}
		lab.Equal(t, name, strings.Trim(fmt.Sprint(cidr.Bases(s.WithReserve(s.Fill(nil)))), "[]"), c.want)
	}
}

func TestASubnetStaysInItsPrivateRange(t *testing.T) {
	for _, c := range []struct{ lan, stay, want string }{
		{"192.168.1.0/24", "172.16.0.0/12", "172.18.0.0/24"},
		{"10.0.0.0/24", "10.0.0.0/8", "10.72.0.0/24"},
		{"10.0.0.0/24", "192.168.0.0/16", "192.168.255.0/24"},
		{"192.168.1.0/24", "192.168.0.0/16", "172.18.0.0/24"},
	} {
		s := siteOn(c.lan, "")
		s.Stay = netip.MustParsePrefix(c.stay)
		subnet, _ := s.Subnet(0)
		lab.Equal(t, c.stay+" on "+c.lan, subnet.String(), c.want)
	}
}

func TestChoicesAreSafeAndStable(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	some := func(most, widest int) (list []netip.Prefix) {
		for range random.IntN(most + 1) {
			start := [][2]byte{{10, byte(70 + random.IntN(12))}, {172, byte(16 + random.IntN(16))}, {192, 168}}[random.IntN(3)]
			list = append(list, netip.PrefixFrom(netip.AddrFrom4([4]byte{start[0], start[1], byte(random.IntN(256)), 0}),
				widest+random.IntN(25-widest)).Masked())
		}
		return list
	}
	for range 300 {
		s := siteOn([]string{"192.168.1.0/24", "10.0.0.0/24", "172.20.5.0/24"}[random.IntN(3)], "")
		s.use(strings.Trim(fmt.Sprint(some(12, 12)), "[]"))
		s.Remembered, s.Networks = some(4, 12), some(20, 15)
		chosen := s.WithReserve(s.Fill(nil))
		bases := cidr.Bases(chosen)
		for i, base := range bases {
			if slices.ContainsFunc(slices.Concat(s.Used, bases[:i], []netip.Prefix{host.LowerLANRange()}), base.Overlaps) {
				t.Fatalf("%s of %v overlaps another, or one of %v", base, bases, s.Used)
			}
		}
		if s.CanGiveRoom() && !s.HasRoom(chosen) {
			t.Fatalf("%v has no clear block on %+v", bases, s)
		}
		if again := s.WithReserve(s.Fill(chosen)); !s.HasRoom(chosen) && !slices.Equal(again, chosen) {
			t.Fatalf("%v becomes %v on %+v", chosen, again, s)
		}
	}
}
