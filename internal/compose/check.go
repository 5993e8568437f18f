package compose

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/state"
	"safe-ipam/ipam"
)

// A Report is the outcome of a check.
type Report struct {
	Subnets  []Judged      `json:"subnets"`
	Findings []api.Finding `json:"findings"`
	Skipped  []string      `json:"skipped,omitempty"`

	grants []state.Grant // what Subnets would become
}

// Judged is the verdict on one pin.
type Judged struct {
	File     string       `json:"file,omitempty"`
	Network  string       `json:"network,omitempty"`
	Subnet   netip.Prefix `json:"subnet"`
	Accepted bool         `json:"accepted"`
}

// FromSubnets returns a project of nameless networks, one for each subnet.
func FromSubnets(subnets []string, options map[string]string) *Project {
	project := &Project{}
	for _, subnet := range subnets {
		project.Networks = append(project.Networks, Network{IPAMDriver: engine.DriverName, Options: options, Subnets: []Subnet{{Subnet: subnet}}})
	}
	return project
}

// Check judges a project's networks, whichever IPAM driver they name. Those of
// existing that are the project's own are not in its way. IsPlugin says that the
// advisor is the one that will decide on the networks that name it.
func Check(project *Project, existing []engine.Network, advisor api.Advisor, isPlugin bool) (Report, error) {
	report := Report{Subnets: []Judged{}, Findings: []api.Finding{}}
	var pins []api.Pin
	var owners []Network
	for _, n := range project.Networks {
		subnets := slices.DeleteFunc(slices.Clone(n.Subnets), func(s Subnet) bool { return !engine.NamesPlugin(n.IPAMDriver) && !s.pinned() })
		if len(subnets) == 0 && engine.NamesPlugin(n.IPAMDriver) {
			subnets = []Subnet{{}} // Its options can still be wrong, and the pools full.
		}
		if len(subnets) == 0 && slices.Contains([]string{"", "bridge"}, n.Driver) {
			report.Findings = append(report.Findings, n.unprotected())
		}
		for _, s := range subnets {
			pin := project.pin(n, s, existing)
			// Of a new network the plugin is told no address, and goes by what it remembers.
			if pin.Bridges != nil || !isPlugin || !engine.NamesPlugin(n.IPAMDriver) {
				pin.Fixed = append(append([]netip.Addr{}, n.Fixed...), pin.Fixed...)
			}
			// A network that has its block already needs no room for another.
			if _, err := ipam.ParsePin(pin); err != nil || s.pinned() || len(pin.Replaces) == 0 {
				pins, owners = append(pins, pin), append(owners, n)
			}
		}
	}

	verdicts, err := advisor.Check(pins)
	if err != nil {
		return Report{}, err
	}
	for i, verdict := range verdicts {
		report.add(owners[i], pins[i], verdict)
	}
	return report, nil
}

func (r *Report) add(n Network, pin api.Pin, verdict api.Verdict) {
	r.Skipped = verdict.Skipped
	found := func(code api.Code, severity api.Severity, message string) {
		r.Findings = append(r.Findings, api.Finding{Code: code, Severity: severity, File: n.File, Network: n.Key, Subnet: verdict.Subnet, Message: message})
	}
	if !verdict.Accepted {
		found(api.PinRefused, api.Error, verdict.Refusal)
	}
	pinned := Subnet{Subnet: pin.Subnet}.pinned()
	for _, warning := range verdict.Warnings {
		if pinned || verdict.Captured {
			found(api.PinRisky, api.Warning, warning)
		}
	}
	if !pinned || !verdict.Subnet.IsValid() {
		return
	}
	judged, network := Judged{n.File, n.Key, verdict.Subnet, verdict.Accepted}, ipam.Network{Subnets: []netip.Prefix{verdict.Subnet}, Options: pin.Options}
	within, _ := netip.ParsePrefix(pin.Range)
	id, _ := state.NewGrantID(verdict.Subnet, within)
	if (ipam.Network{Driver: n.Driver}).OnLAN() { // The engine lets no two bridges split a subnet.
		network.Range = id.Range
	}
	if earlier, taken := r.takenBy(network); taken {
		other := earlier.Subnet.String()
		if earlier.Network != "" {
			other += fmt.Sprintf(" of network %s in %s", earlier.Network, earlier.File)
		}
		found(api.PinsOverlap, api.Error, fmt.Sprintf("subnet %s overlaps %s, so only one of them can be created; change or omit one", judged.Subnet, other))
		judged.Accepted = false
	}
	r.Subnets = append(r.Subnets, judged)
	r.grants = append(r.grants, state.Grant{ID: state.GrantID{Subnet: judged.Subnet, Range: id.Range}, LAN: network.OnLAN()})
}

// takenBy returns an earlier pin that would be in the network's way once granted.
func (r *Report) takenBy(n ipam.Network) (Judged, bool) {
	for _, c := range ipam.Judge(n, ipam.View{Grants: r.grants}) {
		if c.Code == api.SubnetTaken {
			return r.Subnets[slices.IndexFunc(r.Subnets, func(j Judged) bool { return j.Subnet == c.With.Prefix })], true
		}
	}
	return Judged{}, false
}

// pin describes one of n's subnets, with the existing networks that deploying n
// would keep or replace.
func (p *Project) pin(n Network, s Subnet, existing []engine.Network) api.Pin {
	pin := api.Pin{Subnet: s.Subnet, Range: s.Range, Options: n.effectiveOptions()}
	for _, e := range existing {
		if e.Name != n.Name && (e.Project != p.Name || e.Key != n.Key) {
			continue
		}
		pin.Bridges = append(pin.Bridges, e.Bridge)
		for _, own := range e.Subnets {
			pin.Replaces, pin.Fixed = append(pin.Replaces, own.Subnet), append(pin.Fixed, own.Addresses()...)
		}
	}
	return pin
}

func (s Subnet) pinned() bool {
	p, err := netip.ParsePrefix(s.Subnet)
	return s.Subnet != "" && (err != nil || !p.Addr().IsUnspecified())
}

// effectiveOptions returns the options to judge by. The plugin knows only what
// it is told, but a network that will never reach it is judged for what it is.
func (n Network) effectiveOptions() map[string]string {
	if engine.NamesPlugin(n.IPAMDriver) {
		return n.Options
	}
	options := ipam.ForeignOptions(n.Options, n.Labels)
	if (ipam.Network{Driver: n.Driver}).OnLAN() {
		options["network-driver"] = n.Driver
	}
	return options
}

func (n Network) unprotected() api.Finding {
	key := n.Key
	if !regexp.MustCompile(`^[a-zA-Z][\w.-]*$`).MatchString(key) {
		key = strconv.Quote(key)
	}
	return api.Finding{
		Code: api.Unprotected, Severity: api.Warning, File: n.File, Network: n.Key,
		Message: "it has no pinned subnet and does not name safe-ipam, so Docker may give it a range that is in use; add these lines",
		Fix:     []string{"networks:", "  " + key + ":", "    ipam:", "      driver: " + engine.DriverName},
	}
}
