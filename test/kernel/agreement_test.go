package kernel_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/compose"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/plugin/store"
	"safe-ipam/test/lab"
)

// The driver, check, doctor and the collision log learn of a network in four
// ways, and must find the same obstacle in its way, or none.
func TestAllWhoJudgeAgree(t *testing.T) {
	for name, c := range lab.HostCases(t) {
		t.Run(name, hostCase{c}.agree)
	}
}

// A trial is one network on one host.
type trial struct {
	*lab.Host
	t       *testing.T
	subnet  netip.Prefix
	options map[string]string
}

func (c hostCase) agree(t *testing.T) {
	t.Parallel()
	h := c.Host(t)
	p := h.Serve(c.Env()...)
	tr := trial{Host: h, t: t, options: c.Options}
	request := protocol.RequestPoolRequest{Pool: c.Subnet, Options: c.Options, V6: c.IPv6}

	// A block that the driver chose is judged like a pin.
	if tr.subnet, _ = netip.ParsePrefix(c.Subnet); !tr.subnet.IsValid() || tr.subnet.Addr().IsUnspecified() {
		id, block, err := p.RequestPool(request)
		if err != nil {
			// With no network, doctor and the log have nothing to judge.
			if c.IPv6 {
				h.CLI("pick", "--ipv6").Expect(t, 1, err.Error())
			} else {
				lab.Equal(t, "check -f", tr.check("-f", tr.composeFile()), err.Error())
			}
			return
		}
		lab.Must(t, p.ReleasePool(id))
		tr.subnet, tr.options = block, nil
		request = protocol.RequestPoolRequest{Pool: block.String(), V6: c.IPv6}
	}

	arguments := []string{tr.subnet.String()}
	for name, value := range tr.options {
		arguments = append(arguments, "--ipam-opt", name+"="+value)
	}
	byArgument, byFile := tr.check(arguments...), tr.check("-f", tr.composeFile())
	verdicts, err := p.Check([]ipam.Pin{{Subnet: request.Pool, Options: tr.options}})
	lab.Must(t, err)
	code, want := verdicts[0].Code, ""
	if _, _, err := p.RequestPool(request); err != nil {
		want = obstacleIn(err.Error())
		// The network is there all the same, as if it had come before the obstacle.
		p.Shut()
		tr.storeGrant()
	} else {
		p.Shut()
	}
	lab.Equal(t, "the driver names an obstacle", want != "", c.Refuse != nil)
	lab.Equal(t, "check SUBNET", obstacleIn(byArgument), want)
	lab.Equal(t, "check -f", obstacleIn(byFile), want)

	tr.bringUp()
	p = h.Serve(c.Env()...)
	logged := tr.collisionsLogged(p)
	finding := tr.gravestFinding()
	lab.Equal(t, "doctor's code", finding.Code, code)
	lab.Equal(t, "doctor", obstacleIn(finding.Message), want)
	if code == codes.PeerShadowed {
		want = "" // Once the network exists, only dockerd's records tell a peer from a container.
	}
	lab.Equal(t, "check -f on a project that is up", obstacleIn(tr.check("-f", tr.composeFile())), want)
	if want == "" && logged != nil || want != "" && !slices.Contains(logged, want) {
		t.Errorf("the log: got %q, want %q", logged, want)
	}
}

// obstacleIn returns the address or range that follows the subnet in a message.
func obstacleIn(message string) string {
	addresses := regexp.MustCompile(`(\d+(\.\d+){3}|[0-9a-f:]*::[0-9a-f]*)(/\d+)?`).FindAllString(message, 2)
	if len(addresses) < 2 {
		return message
	}
	return addresses[1]
}

func (tr trial) lan() bool { return tr.options["network-driver"] != "" }

func (tr trial) driver() string { return cmp.Or(tr.options["network-driver"], "bridge") }

func (tr trial) optionsJSON() []byte {
	b, err := json.Marshal(tr.options)
	lab.Must(tr.t, err)
	return b
}

func (tr trial) composeFile() string {
	ipam := "driver: safe-ipam"
	if tr.subnet.IsValid() && !tr.subnet.Addr().IsUnspecified() {
		ipam += fmt.Sprintf(", config: [{subnet: %q}]", tr.subnet)
	}
	if tr.options != nil {
		ipam += fmt.Sprintf(", options: %s", tr.optionsJSON())
	}
	return lab.WriteFile(tr.t, filepath.Join(tr.Dir, "compose.yaml"), fmt.Sprintf(
		"name: app\nservices: {web: {image: web}}\nnetworks: {default: {driver: %s, enable_ipv6: %t, ipam: {%s}}}\n", tr.driver(),
		tr.subnet.Addr().Is6(), ipam))
}

// check returns the refusal that the check command prints, if any.
func (tr trial) check(args ...string) string {
	for _, f := range lab.JSON[compose.Report](tr.t, tr.CLI(append([]string{"check", "--json"}, args...)...)).Findings {
		if f.Severity == api.Error {
			return f.Message
		}
	}
	return ""
}

func (tr trial) storeGrant() {
	s, _, err := store.Open(tr.StateDir())
	lab.Must(tr.t, err)
	grant := state.Grant{ID: state.GrantID{Subnet: tr.subnet, Range: tr.subnet}, Holders: make([]state.Holder, 1), LAN: tr.lan()}
	lab.Must(tr.t, s.Commit(state.Change{Put: state.Records{Grants: []state.Grant{grant}}}))
	lab.Must(tr.t, s.Close())
}

// bringUp does what dockerd would: it makes the bridge, and lists the network.
func (tr trial) bringUp() {
	id := strings.Repeat("f", 64)
	gateway := netipx.PrefixLastIP(tr.subnet).Prev()
	if !tr.lan() {
		tr.IP("link add br-" + id[:12] + " up type bridge")
		if !gateway.IsMulticast() {
			tr.IP(fmt.Sprintf("addr add %s/%d dev br-%s", gateway, tr.subnet.Bits(), id[:12]))
		}
	}
	tr.Env = append(tr.Env, "DOCKER_HOST="+lab.FakeEngine{Networks: []string{fmt.Sprintf(
		`{"Id": %q, "Name": "app_default", "Driver": %q, "Scope": "local", "EnableIPv6": true, "IPAM": {"Driver": "safe-ipam", "Options": %s, "Config": [{"Subnet": %q, "Gateway": %q}]}}`,
		id, tr.driver(), tr.optionsJSON(), tr.subnet, gateway)}}.Start(tr.t))
}

// collisionsLogged returns the obstacles that the log names after a whole sample.
func (tr trial) collisionsLogged(p *lab.Plugin) (obstacles []string) {
	tr.AwaitSample(p.Client)
	for _, line := range regexp.MustCompile(`network \S+ now collides.*`).FindAllString(p.Log(), -1) {
		if !strings.Contains(line, "captures its traffic") { // That refuses no pin.
			obstacles = append(obstacles, obstacleIn(line))
		}
	}
	return obstacles
}

// gravestFinding returns doctor's first complaint of an overlap, if it has one.
// A gateway comes first, even where that is only a note since the host stays online.
func (tr trial) gravestFinding() api.Finding {
	overlaps := []codes.Code{codes.RouteShadowed, codes.ResolverShadowed, codes.ExcludeShadowed, codes.PeerShadowed, codes.SubnetUnusable}
	findings := lab.JSON[audit.Report](tr.t, tr.CLI("doctor", "--json")).Findings
	if i := slices.IndexFunc(findings, func(f api.Finding) bool { return f.Code == codes.GatewaySwallowed }); i >= 0 {
		return findings[i]
	}
	for _, f := range findings {
		if f.Severity != api.Note && slices.Contains(overlaps, f.Code) {
			return f
		}
	}
	return api.Finding{}
}
