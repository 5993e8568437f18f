package reconcile

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
	"safe-ipam/test/lab"
)

// A recorder is a plugin that notes each repair request, and answers with steps.
type recorder struct {
	steps  []repair.Step
	onLook func()
	// refusal is dockerd's answer for a name that does not lead here.
	refusal string

	mu       sync.Mutex
	requests []ipam.RepairRequest
}

func (p *recorder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == string(api.BeginRepairMethod) {
		_ = json.NewEncoder(w).Encode("token")
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	var req ipam.RepairRequest
	if _ = json.NewDecoder(r.Body).Decode(&req); req.Subnets == nil && req.Unsure == nil {
		_, _ = fmt.Fprint(w, "null") // A call for its activity, or a check of the token.
		return
	}
	if p.requests = append(p.requests, req); p.onLook != nil {
		p.onLook()
	}
	_ = json.NewEncoder(w).Encode(p.steps)
}

// dryRuns says of each request whether it was a dry run.
func (p *recorder) dryRuns() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var all []bool
	for _, req := range p.requests {
		all = append(all, req.DryRun)
	}
	return fmt.Sprint(all)
}

// run repairs from a dockerd that reaches the plugin by the given driver names.
func run(ctx context.Context, t *testing.T, p *recorder, dryRun bool, leadHere ...string) error {
	network := func(name, scope, driver, subnet, more string) string {
		return fmt.Sprintf(
			`{"Id": "id-%s", "Name": %[1]q, "Driver": "bridge", "Scope": %q, "IPAM": {"Driver": %q, "Config": [{"Subnet": %q}]}%s}`, name,
			scope, driver, subnet, more)
	}
	t.Setenv("DOCKER_HOST", lab.FakeEngine{
		Networks: []string{
			network("bare", "local", "safe-ipam", "10.1.0.0/24",
				`, "Containers": {"web": {"IPv4Address": "10.1.0.2/24"}, "ep-1": {"IPv4Address": "10.1.0.3/24"}}`),
			network("tagged", "local", "safe-ipam:v1", "10.2.0.0/24", ""),
			network("builtin", "local", "default", "10.3.0.0/24", ""),
			network("foreign", "local", "infoblox", "10.4.0.0/24", ""),
			network("scoped", "swarm", "safe-ipam:v1", "10.6.0.0/24", `, "ConfigFrom": {"Network": "config"}`),
			network("no-ipv6", "local", "safe-ipam", "fd07::/64", ""),
			network("overlay", "swarm", "safe-ipam:v1", "10.5.0.0/24", `, "Driver": "overlay"`),
		},
		Containers: []string{
			`{"Id": "down", "State": "exited", "NetworkSettings": {"Networks": {"bare": {"NetworkID": "id-bare", "IPAddress": "10.1.0.9", "IPAMConfig": {"IPv4Address": "10.1.0.9"}}}}}`,
			`{"Id": "web", "State": "running", "NetworkSettings": {"Networks": {"bare": {"NetworkID": "id-bare", "IPAddress": "10.1.0.2", "IPPrefixLen": 24}}}}`,
		},
		Plugins: []string{`{"Name": "safe-ipam:v1", "Enabled": true, "Config": {"Interface": {"Socket": "safe-ipam.sock"}}}`},
		Refusal: func(driver string) string {
			if slices.Contains(leadHere, driver) {
				return "IpamDriver.RequestPool: " + codes.Refusal{Code: codes.OwnChallenge}.Tagged()
			}
			return cmp.Or(p.refusal, codes.Refusal{Code: codes.OtherChallenge}.Tagged())
		},
	}.Start(t))
	engine, err := docker.Connect(ctx, docker.NewTarget())
	lab.Must(t, err)
	defer engine.Close()
	socket := lab.ServeSocket(t, p)
	_, err = (&Reconciler{Plugin: client.New(socket), Socket: socket, Docker: engine}).Repair(ctx, dryRun)
	return err
}

func TestOnlyProvenDriversCount(t *testing.T) {
	for want, leadHere := range map[string][]string{
		"bare [10.1.0.2] [10.1.0.9], scoped [] [], tagged [] [], unsure [10.4.0.0/24]": {"safe-ipam", "safe-ipam:v1"},
		"bare [10.1.0.2] [10.1.0.9], unsure [10.4.0.0/24 10.6.0.0/24 10.2.0.0/24]":     {"safe-ipam"},
		"scoped [] [], tagged [] [], unsure [10.1.0.0/24 10.4.0.0/24]":                 {"safe-ipam:v1"},
	} {
		p := &recorder{}
		lab.Must(t, run(t.Context(), t, p, false, leadHere...))
		lab.Equal(t, "dry runs", p.dryRuns(), "[true false]")
		var got string
		for _, s := range p.requests[1].Subnets {
			got += fmt.Sprintf("%s %v %v, ", s.Network, s.InUse, s.Fixed)
		}
		lab.Equal(t, "records", fmt.Sprint(got, "unsure ", p.requests[1].Unsure), want)
	}
}

func TestAnotherEngineRepairsNothing(t *testing.T) {
	p := &recorder{}
	lab.Equal(t, "refused", errors.Is(run(t.Context(), t, p, false), ErrOtherEngine), true)
	lab.Equal(t, "requests", p.dryRuns(), "[]")
}

func TestAnUnrelatedErrorIsNotAnotherEngine(t *testing.T) {
	for refusal, other := range map[string]bool{
		`plugin "safe-ipam" not found`:                            false, // said of safe-ipam:v1 too
		"authorization denied by plugin opa":                      false,
		"IpamDriver.RequestPool: safe-ipam cannot open its state": false,
		`invalid ipam driver: "safe-ipam"`:                        true,
	} {
		err := run(t.Context(), t, &recorder{refusal: refusal}, false)
		lab.Equal(t, refusal, fmt.Sprint(err != nil, errors.Is(err, ErrOtherEngine)), fmt.Sprint(true, other))
	}
}

func TestNothingIsFreedBeforeItsNetworkIsInspected(t *testing.T) {
	p := &recorder{
		steps: []repair.Step{{Action: repair.Free, Subnet: netip.MustParsePrefix("10.1.0.0/24"), Address: netip.MustParseAddr("10.1.0.3")}},
	}
	lab.Must(t, run(t.Context(), t, p, false, "safe-ipam"))
	inUse := p.requests[1].Subnets[0].InUse
	slices.SortFunc(inUse, netip.Addr.Compare)
	lab.Equal(t, "with the endpoint that has no container", fmt.Sprint(inUse), "[10.1.0.2 10.1.0.3]")
}

func TestADryRunStaysDry(t *testing.T) {
	p := &recorder{}
	lab.Must(t, run(t.Context(), t, p, true, "safe-ipam"))
	lab.Equal(t, "dry runs", p.dryRuns(), "[true true]")
}

func TestAnInterruptedRepairChangesNothing(t *testing.T) {
	for _, steps := range [][]repair.Step{nil, {{Action: repair.Free}}} {
		ctx, interrupt := context.WithCancel(t.Context())
		p := &recorder{steps: steps, onLook: interrupt}
		lab.Equal(t, "fails", run(ctx, t, p, false, "safe-ipam") != nil, true)
		lab.Equal(t, "dry runs", p.dryRuns(), "[true]")
	}
}
