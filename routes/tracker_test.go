package routes

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/routes/host"
)

func bridge(name string, ports ...string) []host.Link {
	links := []host.Link{{Index: 10, Name: name, Bridge: true}}
	for i, port := range ports {
		links = append(links, host.Link{Index: 11 + i, Master: 10, Name: port})
	}
	return links
}

const dockerName, containerPort = "br-0123456789ab", "veth0a1b2c3"

func TestWhichBridgesAreDockers(t *testing.T) {
	granted := host.Query{Granted: []netip.Prefix{bridgeAddress().Subnet}}
	for name, c := range map[string]struct {
		links        []host.Link
		known        host.Query
		uplink, want bool
	}{
		"by-name":                 {links: bridge(dockerName), want: true},
		"by-port":                 {links: bridge("mine", containerPort), want: true},
		"by-grant":                {links: bridge("mine"), known: granted, want: true},
		"by-the-engine":           {links: bridge("br0", "eth1"), known: host.Query{Bridges: []string{"br0"}}, want: true},
		"routing-via-a-container": {links: bridge(dockerName, containerPort), uplink: true, want: true},
		"likewise-with-its-name":  {links: bridge("mine", containerPort), known: granted, uplink: true, want: true},
		"ours-with-a-machine":     {links: bridge(dockerName, "tap0"), known: granted, want: true},
		"vmbr0":                   {links: bridge("vmbr0")},
		"br-lan":                  {links: bridge("br-lan", "eth1", containerPort)},
		"br-lan-on-a-granted-one": {links: bridge("br-lan", "eth1"), known: granted},
		"uplink-with-a-veth":      {links: bridge("br0", containerPort), uplink: true},
		"wifi-on-a-granted-one":   {links: []host.Link{{Index: 10, Name: "wlan0"}}, known: granted},
	} {
		r := lan(everything(), c.links...)
		if c.uplink {
			r.Route(via("0.0.0.0/0", "172.20.0.50", 10))
		}
		if got := len(NewTracker().classified(r, c.known).Networks()) == 1; got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

// A scene drives a tracker, on a clock that moves between any two steps.
type scene struct {
	*Tracker
	t       *testing.T
	known   host.Query
	sockets []Socket
	flows   []Flow
}

func play(t *testing.T, script func(*scene)) {
	synctest.Test(t, func(t *testing.T) { script(&scene{Tracker: NewTracker(), t: t, sockets: []Socket{}}) })
}

// connect opens a connection from the host to 172.20.0.2, which both a socket and a flow show.
func (s *scene) connect() {
	id, here, there := len(s.sockets), addr("192.168.1.20"), addr("172.20.0.2")
	s.sockets = append(s.sockets, Socket{Cookie: uint64(id), Local: here, Remote: there})
	s.flows = append(s.flows, Flow{ID: uint32(id), Src: here, Dst: there, ReplySrc: there, ReplyDst: here, Replied: true})
}

func (s *scene) read(links ...host.Link) *builder {
	time.Sleep(time.Second)
	defer time.Sleep(time.Second)
	r := lan(everything(), links...)
	r.sockets = s.sockets
	return r
}

func peers(snap *host.Snapshot) (found []netip.Prefix) {
	for _, o := range snap.Obstacles {
		if o.Kind == host.KindPeer {
			found = append(found, host.PeerRange(o.Prefix.Addr()))
		}
	}
	return found
}

// sample expects sockets and flows alike to show outsiders in just these ranges.
func (s *scene) sample(want string, links ...host.Link) {
	s.t.Helper()
	snap := s.learnt(s.read(links...), s.known)
	outsiders, err := s.SampleFlows(snap, host.Query{Granted: s.known.Granted, Areas: host.Private()}, func(yield func(Flow)) error {
		for _, f := range s.flows {
			yield(f)
		}
		return nil
	})
	if fmt.Sprint(peers(snap)) != want || fmt.Sprint(outsiders) != want || err != nil {
		s.t.Errorf("the peers are %v and the outsiders %v, %v; want %s", peers(snap), outsiders, err, want)
	}
}

func (s *scene) former(want string) {
	s.t.Helper()
	if got := fmt.Sprint(s.Former()); got != want {
		s.t.Errorf("the former subnets are %s, want %s", got, want)
	}
}

func TestLeftoverConnectionsHideNoRealPeer(t *testing.T) {
	play(t, func(s *scene) {
		s.sample("[]", bridge(dockerName)...)
		s.connect()
		s.sample("[]")
		s.sample("[]")
		s.former("[172.20.0.0/24]")
		s.connect()
		s.sample("[172.20.0.0/24]")

		s.sockets, s.flows = []Socket{}, nil
		s.sample("[]")
		s.former("[]")
	})
}

func TestANetworkBetweenTwoSamples(t *testing.T) {
	play(t, func(s *scene) {
		s.sample("[]")
		links := bridge("mine", containerPort)
		for i, step := range []struct{ got, worthALook bool }{
			{s.noticeLink(links[0], false), true},
			{s.noticeAddress(bridgeAddress()), true},
			{s.noticeLink(links[1], false), true}, // It shows the bridge to be Docker's.
			{s.noticeLink(links[1], true), false},
			{s.noticeAddress(bridgeAddress()), true},
			{s.noticeLink(links[0], true), false},
		} {
			if step.got != step.worthALook {
				s.t.Errorf("event %d: want %v", i, step.worthALook)
			}
		}
		s.connect()
		s.sample("[]")
	})
}

func TestAReleasedSubnetIsKnownAfterARestart(t *testing.T) {
	play(t, func(s *scene) {
		subnet := bridgeAddress().Subnet
		s.known.Granted = []netip.Prefix{subnet}
		s.connect()
		s.sample("[]", bridge(dockerName)...)
		s.former("[]") // The grant says it.

		s.known = host.Query{}
		s.Existed(subnet)
		stored := s.Former()
		s.Tracker = NewTracker()
		s.Existed(stored...)
		s.sample("[]")
		s.sample("[]")
	})
}

func TestClassifyingChangesNothing(t *testing.T) {
	play(t, func(s *scene) {
		s.classified(s.read(bridge("mine", containerPort)...), s.known)
		s.former("[]")
		if networks := s.classified(s.read(bridge("mine")...), s.known).Networks(); networks != nil {
			s.t.Errorf("a question taught it of %v", networks)
		}
		s.learnt(s.read(bridge("mine", containerPort)...), s.known)
		if s.classified(s.read(bridge("mine")...), s.known).Networks() == nil {
			s.t.Error("a sample taught it nothing")
		}
	})
}

func TestWhichFlowsProveAnOutsider(t *testing.T) {
	here, there, container := addr("192.168.1.20"), addr("10.9.0.9"), addr("172.20.0.2")
	for name, c := range map[string]struct {
		flow Flow
		want bool
	}{
		"answered":       {Flow{Src: here, Dst: there, ReplySrc: there, ReplyDst: here, Replied: true}, true},
		"unanswered":     {Flow{Src: here, Dst: there, ReplySrc: there, ReplyDst: here}, false},
		"masqueraded":    {Flow{Src: container, Dst: there, ReplySrc: there, ReplyDst: here, Replied: true}, true},
		"inbound-ping":   {Flow{Src: there, Dst: here, ReplySrc: here, ReplyDst: there, Replied: true}, false},
		"published-port": {Flow{Src: there, Dst: here, ReplySrc: container, ReplyDst: there, Replied: true, Handshaken: true}, true},
		"passing-through": {
			Flow{Src: there, Dst: addr("10.1.1.1"), ReplySrc: addr("10.1.1.1"), ReplyDst: there, Replied: true, Handshaken: true},
			false,
		},
	} {
		end, proven := c.flow.outsideEnd(map[netip.Addr]bool{here: true}, cidr.SetOf(bridgeAddress().Subnet))
		if proven != c.want || proven && end != there {
			t.Errorf("%s: got %s, %v", name, end, proven)
		}
	}
}

func TestAFloodOfFlowsHidesNoneNearThePools(t *testing.T) {
	here, inPool := addr("192.168.1.20"), addr("10.72.3.9")
	found, err := NewTracker().SampleFlows(snapshot(lan(everything())), host.Query{Areas: host.Private()}, func(yield func(Flow)) error {
		for i := range 5000 {
			there := netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 9})
			yield(Flow{Src: here, Dst: there, ReplySrc: there, ReplyDst: here, Replied: true})
		}
		yield(Flow{Src: here, Dst: inPool, ReplySrc: inPool, ReplyDst: here, Replied: true})
		return nil
	})
	if err != nil || len(found) > 5000 || !slices.Contains(found, host.PeerRange(inPool)) {
		t.Errorf("%d ranges, %v", len(found), err)
	}
}
