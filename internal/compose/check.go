package compose

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/ipam"
)

// A Report is the outcome of a check.
type Report struct {
	Subnets  []Judged      `json:"subnets"`
	Findings []api.Finding `json:"findings"`
	Skipped  []string      `json:"skipped,omitempty"`
}

// Judged is the verdict on one pin.
type Judged struct {
	File     string       `json:"file,omitempty"`
	Network  string       `json:"network,omitempty"`
	Subnet   netip.Prefix `json:"subnet"`
	Accepted bool         `json:"accepted"`
	lan      bool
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
// existing that are the project's own are not in its way.
func Check(project *Project, existing []engine.Network, advisor api.Advisor) (Report, error) {
	report := Report{Subnets: []Judged{}, Findings: []api.Finding{}}
	var pins []api.Pin
	var owners []Network
	for _, n := range project.Networks {
		subnets := slices.DeleteFunc(slices.Clone(n.Subnets), func(s Subnet) bool { return !n.usesPlugin() && !s.pinned() })
		if len(subnets) == 0 && n.usesPlugin() {
			subnets = []Subnet{{}} // Its options can still be wrong, and the pools full.
		}
		if len(subnets) == 0 && slices.Contains([]string{"", "bridge"}, n.Driver) {
			report.Findings = append(report.Findings, n.unprotected())
		}
		for _, s := range subnets {
			pin := api.Pin{Subnet: s.Subnet, Range: s.Range, Options: n.effectiveOptions()}
			for _, own := range project.own(n, existing) {
				pin.Bridges = append(pin.Bridges, own.Bridge)
				for _, s := range own.Subnets {
					pin.Replaces = append(pin.Replaces, s.Subnet)
				}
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
	if !(Subnet{Subnet: pin.Subnet}).pinned() || !verdict.Subnet.IsValid() {
		return
	}
	for _, warning := range verdict.Warnings {
		found(api.PinRisky, api.Warning, warning)
	}
	judged := Judged{n.File, n.Key, verdict.Subnet, verdict.Accepted, pin.Options["network-driver"] != ""}
	for _, earlier := range r.Subnets {
		if earlier.Subnet.Overlaps(judged.Subnet) && (!earlier.lan || !judged.lan) {
			other := earlier.Subnet.String()
			if earlier.Network != "" {
				other += fmt.Sprintf(" of network %s in %s", earlier.Network, earlier.File)
			}
			found(api.PinsOverlap, api.Error, fmt.Sprintf("subnet %s overlaps %s, so only one of them can be created; change or omit one", judged.Subnet, other))
			judged.Accepted = false
			break
		}
	}
	r.Subnets = append(r.Subnets, judged)
}

// own returns the existing networks that deploying n would keep or replace.
func (p *Project) own(n Network, existing []engine.Network) []engine.Network {
	return slices.DeleteFunc(slices.Clone(existing), func(e engine.Network) bool {
		return e.Name != n.Name && (e.Project != p.Name || e.Key != n.Key)
	})
}

func (s Subnet) pinned() bool {
	p, err := netip.ParsePrefix(s.Subnet)
	return s.Subnet != "" && (err != nil || !p.Addr().IsUnspecified())
}

func (n Network) usesPlugin() bool {
	return engine.NamesPlugin(n.IPAMDriver)
}

// effectiveOptions returns the options to judge by. The plugin knows only what
// it is told, but a network that will never reach it is judged for what it is.
func (n Network) effectiveOptions() map[string]string {
	if n.usesPlugin() {
		return n.Options
	}
	options := map[string]string{}
	maps.Copy(options, n.Options)
	maps.DeleteFunc(options, func(name, _ string) bool { return name != "allow-overlap" && name != "network-driver" })
	if n.Driver == "macvlan" || n.Driver == "ipvlan" {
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
