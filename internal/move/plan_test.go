package move

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/references"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
	"safe-ipam/test/lab"
)

var prefix = netip.MustParsePrefix

// An advisor refuses what overlaps the host's LAN, and picks from 10.72.0.0/13.
type advisor struct{ api.Advisor }

func (advisor) Check(pins []ipam.Pin) ([]ipam.Verdict, error) {
	subnet := prefix(pins[0].Subnet)
	if subnet.Overlaps(prefix("192.168.1.0/24")) {
		return []ipam.Verdict{{Subnet: subnet, Refusal: "it is the LAN"}}, nil
	}
	return []ipam.Verdict{{Subnet: subnet, Accepted: true}}, nil
}

func (advisor) Space() (ipam.Space, error) {
	return ipam.Space{Pools: []cidr.Pool{cidr.NewPool(prefix("10.72.0.0/13"))}}, nil
}

func TestPlans(t *testing.T) {
	addr := netip.MustParseAddr
	fixed := docker.Member{Name: "db"}
	lab.Must(t, json.Unmarshal([]byte(`{"IPAMConfig": {"IPv4Address": "172.18.1.5"}}`), &fixed.Endpoint))
	needing := func(needs docker.Needs) []docker.Member {
		return []docker.Member{{Name: "web", Running: true, Needs: needs}}
	}
	running := func(first string, n int) (members []docker.Member) {
		for at := addr(first); len(members) < n; at = at.Next() {
			members = append(members, docker.Member{Running: true})
			members[len(members)-1].Endpoint.IPAddress = at
		}
		return members
	}
	for name, c := range map[string]struct {
		subnets, trusted string
		members          []docker.Member
		req              Request
		want             string
	}{
		"a /16 becomes a block":      {want: "default [{172.18.0.0/16 10.72.1.0/24}]"},
		"a small one keeps its size": {subnets: `{"Subnet": "172.18.0.0/28"}`, want: "[{172.18.0.0/28 10.72.1.0/28}]"},
		"a full one becomes a block": {
			subnets: `{"Subnet": "172.18.0.0/29"}`, members: running("172.18.0.2", 5), want: "[{172.18.0.0/29 10.72.1.0/24}] []",
		},
		"a full block grows": {
			subnets: `{"Subnet": "172.18.0.0/24"}`, members: running("172.18.0.2", 240), want: "[{172.18.0.0/24 10.72.4.0/22}] []",
		},
		"a full range grows": {
			subnets: `{"Subnet": "172.18.0.0/24", "IPRange": "172.18.0.200/29", "Gateway": "172.18.0.1"}`,
			members: running("172.18.0.200", 8),
			want:    "[{172.18.0.0/24 10.72.2.0/23}] [10.72.3.0/24]",
		},
		"room to grow fourfold": {members: make([]docker.Member, 100), want: "[{172.18.0.0/16 10.72.2.0/23}]"},
		"only IPv4 leaves by default": {
			subnets: `{"Subnet": "fd18::/64"}, {"Subnet": "172.18.0.0/16"}`, want: "[{172.18.0.0/16 10.72.1.0/24}]",
		},
		"it has changed meanwhile": {req: Request{Leave: []netip.Prefix{prefix("172.19.0.0/16")}}, want: "default []"},
		"adopted where it is":      {req: Request{Adopt: true, Subnets: []netip.Prefix{prefix("172.18.0.0/16")}}, want: "safe-ipam []"},
		"given a harmful subnet":   {req: Request{Subnets: []netip.Prefix{prefix("192.168.0.0/16")}}, want: "refused: it is the LAN"},
		"given another network's": {
			req: Request{Subnets: []netip.Prefix{prefix("10.72.0.0/16")}}, want: "refused: 10.72.0.0/16 overlaps 10.72.0.0/24",
		},
		"given the wrong family": {
			req: Request{Subnets: []netip.Prefix{prefix("fd00::/64")}}, want: "refused: it has no subnet of the same family",
		},
		"a fixed address": {
			members: []docker.Member{fixed},
			want:    "refused: container db has the fixed address 172.18.1.5; add --renumber to make that 10.72.3.5",
		},
		"a fixed address, renumbered": {
			members: []docker.Member{fixed}, req: Request{Renumber: true}, want: "[{172.18.0.0/16 10.72.2.0/23}]",
		},
		"a reference": {
			trusted: "172.16.0.0/12", want: "refused: the variable TRUSTED of container proxy names 172.16.0.0/12",
		},
		"a reference, renumbered": {trusted: "172.18.0.1", req: Request{Renumber: true}, want: "[{172.18.0.0/16 10.72.1.0/24}]"},
		"a reference to both":     {trusted: "172.16.0.0/12,10.0.0.0/8", want: "[{172.18.0.0/16 10.72.1.0/24}]"},
		"a port on the bridge": {
			members: needing(docker.Needs{Bindings: []netip.Addr{addr("172.18.0.1")}}),
			want:    "refused: container web publishes a port on 172.18.0.1",
		},
		"the network's id": {
			members: needing(docker.Needs{ID: true}), want: "refused: container web names the network by its id",
		},
		"a port would change": {
			members: needing(docker.Needs{RandomPorts: true}), req: Request{Cautious: true}, want: "refused: it takes a person",
		},
	} {
		n, _ := docker.ReadCreate(fmt.Appendf(nil,
			`{"Name": "shop", "Driver": "bridge", "EnableIPv6": true, "IPAM": {"Driver": "default", "Config": [%s]}}`,
			cmp.Or(c.subnets, `{"Subnet": "172.18.0.0/16"}`)), "")
		p := &plan{
			req:     c.req,
			record:  record{Network: n, Members: c.members, IPAMDriver: "default"},
			advisor: advisor{},
			taken:   []netip.Prefix{prefix("10.72.0.0/24")},
		}
		p.references.References = references.InContainers([]docker.ContainerSettings{{Name: "proxy",
			Env: []string{"TRUSTED=" + c.trusted}}})
		err := p.decide(&host.Snapshot{})
		got := fmt.Sprint("refused: ", err)
		if codes.Of(err) != codes.Declined {
			lab.Must(t, err)
			got = fmt.Sprint(p.IPAMDriver, " ", p.Shifts, p.Ranges)
		}
		lab.Contains(t, name+": "+got, c.want)
	}
}

// The file is the label of a move that efdc2ba has begun.
func TestAStoredRecordOpensWhole(t *testing.T) {
	content, err := os.ReadFile("testdata/record-v1.json")
	lab.Must(t, err)
	var r record
	lab.Must(t, json.Unmarshal(content, &r))
	n := r.after()
	lab.Equal(t, "the record's name", r.name(), "safe-ipam-move-0123456789ab")
	lab.Equal(t, "network", fmt.Sprint(n.Name, " ", n.IPAMDriver(), " ", n.Internal, n.Options, n.Labels),
		"shop safe-ipam true map[com.docker.network.driver.mtu:1400] map[team:shop]")
	lab.Equal(t, "subnets", fmt.Sprint(n.Prefixes(), n.IPAM.Config[0]),
		"[10.72.0.0/24 fd18::/64] {10.72.0.0/24 10.72.0.128/25 10.72.0.1 map[printer:10.72.0.9]}")
	m := n.members[0]
	lab.Equal(t, "container", fmt.Sprint(m.Name, m.Fixed(), m.Endpoint.Aliases, m.ChoseMAC, m.Endpoint.MacAddress),
		"web[10.72.0.5] [www] true 02:00:00:00:00:05")
}
