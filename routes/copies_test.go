package routes

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

// twoNetworks reads a host with docker0 and, unless it is gone, a bridge on
// 172.20.0.0/24. The routes on tun0 come before or after the bridges' own.
func twoNetworks(query host.Query, gone, first bool, onTunnel ...string) *builder {
	r := newBuilder(query)
	links := []host.Link{
		{Index: tun0, Name: "tun0"},
		{Index: 9, Name: "docker0", Bridge: true},
		{Index: 10, Name: "br-0123456789ab", Bridge: true},
	}
	addrs := []linkAddress{{9, addr("172.17.0.1"), prefix("172.17.0.0/16")}, bridgeAddress()}
	if gone {
		links, addrs = links[:2], addrs[:1]
	}
	r.Interfaces(links, addrs)
	r.Rules([]Rule{{To: prefix("0.0.0.0/0"), Priority: 32766, Table: host.TableMain}})
	for _, tunnel := range []bool{first, !first} {
		for _, a := range addrs {
			if !tunnel {
				r.Route(&Route{Dst: a.Subnet, Hops: []Hop{{Link: a.Link}}, Table: host.TableMain, Implicit: true})
			}
		}
		for _, dst := range onTunnel {
			if tunnel {
				r.Route(via(dst, "", tun0))
			}
		}
	}
	return r
}

func copiesIn(snap *host.Snapshot) string {
	var found []string
	for _, o := range snap.Obstacles {
		if o.Copy {
			found = append(found, o.Prefix.String())
		}
	}
	return fmt.Sprint(strings.Join(found, " "), "; ", len(snap.Captures), " capture")
}

func TestWhichRoutesAreCopies(t *testing.T) {
	const docker0, app = "172.17.0.0/16", "172.20.0.0/24"
	pooled := host.Query{Pools: []cidr.Pool{cidr.NewPool(netip.MustParsePrefix("172.20.0.0/16"))}}
	tolerant := pooled
	tolerant.Tolerated = []netip.Prefix{prefix(app)}
	for name, c := range map[string]struct {
		b    *builder
		want string
	}{
		"every-network":           {twoNetworks(host.Query{}, false, true, docker0, app), docker0 + " " + app + "; 2 capture"},
		"every-network-outranked": {twoNetworks(host.Query{}, false, false, docker0, app), docker0 + " " + app + "; 0 capture"},
		"a-real-collision":        {twoNetworks(pooled, false, true, docker0), "; 0 capture"},
		"the-only-network":        {twoNetworks(pooled, true, true, docker0), "; 0 capture"},
		"a-block":                 {twoNetworks(pooled, false, true, app), app + "; 1 capture"},
		"a-block-outranked":       {twoNetworks(pooled, false, false, app), "; 0 capture"},
		"there-first":             {twoNetworks(tolerant, false, true, app), "; 0 capture"},
	} {
		if got := copiesIn(snapshot(c.b)); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestACopyOutlivesItsNetwork(t *testing.T) {
	const docker0, app = "172.17.0.0/16", "172.20.0.0/24"
	tracker := NewTracker()
	sample := func(want string, onTunnel ...string) {
		t.Helper()
		if got, _, _ := strings.Cut(copiesIn(tracker.learnt(twoNetworks(everything(), true, true, onTunnel...), host.Query{})),
			";"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	sample("")
	tracker.Existed(prefix(app)) // It came and went between two samples.
	for range 3 {
		sample(docker0+" "+app, docker0, app)
	}
	sample("")
	sample("", app)
}
