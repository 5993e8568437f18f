package compose

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/state"
)

// A Report is the outcome of a check.
type Report struct {
	Subnets  []Judged      `json:"subnets"`
	Findings []api.Finding `json:"findings"`
	Skipped  []string      `json:"skipped,omitempty"`
	BadFiles []string      `json:"bad_files,omitempty"`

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
		n := Network{Written: []Subnet{{Subnet: subnet}}}
		n.IPAM.Driver, n.IPAM.Options = docker.DriverName, options
		project.Networks = append(project.Networks, n)
	}
	return project
}

// Check judges a project's networks, whichever IPAM driver they name.
func Check(project *Project, site Site) (Report, error) {
	report := Report{Subnets: []Judged{}, Findings: []api.Finding{}}
	var pins []api.Pin
	var owners []Network
	for _, n := range project.Networks {
		if n.File != "" {
			n = report.review(n, site)
		}
		for _, pin := range project.pins(n, site) {
			pins, owners = append(pins, pin), append(owners, n)
		}
	}

	verdicts, err := site.Advisor.Check(pins)
	if err != nil {
		return Report{}, err
	}
	for i, verdict := range verdicts {
		report.add(owners[i], pins[i], verdict)
	}
	return report, nil
}

// review reports what a file's network has wrong by itself, and returns it as the engine would get it.
func (r *Report) review(n Network, site Site) Network {
	const unnamed = "it has no pinned IPv4 subnet and does not name safe-ipam, so "
	r.Findings = append(r.Findings, n.rejections(site.TakesHostBits)...)
	pinsIPv4 := slices.ContainsFunc(n.Written, func(s Subnet) bool { return s.isIPv4() && s.pinned() })
	switch automatic := !n.Ours() && !pinsIPv4; {
	case automatic && n.Routes(false) && !site.Covered():
		r.Findings = append(r.Findings, n.finding(api.Unprotected, api.Warning,
			unnamed+"Docker may give it a range that is in use; run 'sudo safe-ipam protect', or add these lines", n.naming(docker.DriverName)...))
	case automatic && n.IsOverlay() && !site.SwarmCovered():
		r.Findings = append(r.Findings, n.finding(api.Unprotected, api.Warning,
			unnamed+"Swarm may give it a range that its containers need; add these lines", n.naming(docker.PluginName)...))
	case n.IsOverlay() && n.IPAM.Driver == docker.DriverName:
		r.Findings = append(r.Findings, n.finding(api.PinInvalid, api.Error,
			"Swarm takes only the plugin's tagged name, so Docker rejects the network; write this", n.naming(docker.PluginName)...))
	}
	bare := n
	bare.IPAM.Options = nil
	if !n.IsOverlay() && !maps.Equal(n.effectiveOptions(), bare.effectiveOptions()) && site.Dropping() != "" {
		r.Findings, n = append(r.Findings, n.dropped(site.Dropping())), bare
	}
	if n.Ours() && n.Enabled(false) && !slices.ContainsFunc(n.Written, Subnet.isIPv4) {
		n.Written = append(slices.Clip(n.Written), Subnet{}) // Its options can still be wrong, and the pools full.
	}
	return n
}

// pins returns what to ask the advisor about a network.
func (p *Project) pins(n Network, site Site) (pins []api.Pin) {
	ours := n.Ours()
	for _, s := range n.Written {
		pin := p.pin(n, s, site.Existing)
		// Of a new network the plugin is told no address, and goes by what it remembers.
		if pin.Planned = n.Fixed; pin.Bridges != nil || !site.IsPlugin || !ours {
			pin.Fixed = append(append([]netip.Addr{}, n.Fixed...), pin.Fixed...)
		}
		// A network that has its block already needs no room for another.
		if _, err := ipam.ParsePin(pin); s.pinned() || ours && (err != nil || len(pin.Replaces) == 0) {
			pins = append(pins, pin)
		}
	}
	return pins
}

func (r *Report) add(n Network, pin api.Pin, verdict api.Verdict) {
	r.Skipped, r.BadFiles = verdict.Skipped, verdict.BadFiles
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
	judged, network := Judged{n.File, n.Key, verdict.Subnet, verdict.Accepted}, ipam.Network{Subnet: verdict.Subnet, Options: pin.Options}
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
func (p *Project) pin(n Network, s Subnet, existing docker.Networks) api.Pin {
	var config docker.IPAMConfig
	config.Subnet, _ = netip.ParsePrefix(s.Subnet)
	config.IPRange, _ = netip.ParsePrefix(s.Range)
	config.Gateway, _ = netip.ParseAddr(s.Within[gateway])
	pin := n.Pin(config)
	pin.Subnet, pin.Range, pin.Options, pin.Overlay = s.Subnet, s.Range, n.effectiveOptions(), n.IsOverlay()
	if !n.Ours() && n.IsBridge() && !n.Routes(!s.isIPv4()) {
		pin.Options[ipam.DriverOption] = "macvlan" // Like such a network, it gives the host no route.
	}
	for _, e := range existing {
		if !p.owns(n, e) {
			pin.Others = append(pin.Others, docker.Networks{e}.Overlays()...)
			continue
		}
		pin.Overlay = pin.Overlay || e.Global() // In a stack, that is the default.
		pin.Bridges = append(pin.Bridges, e.Bridge())
		for _, own := range e.Subnets {
			pin.Replaces, pin.Fixed = append(pin.Replaces, own.Subnet), append(pin.Fixed, own.Addresses()...)
		}
	}
	return pin
}

// owns reports whether an existing network is n. Unless a stack's name is given, it may be any.
func (p *Project) owns(n Network, e docker.Network) bool {
	project, key := e.ComposeKey()
	return e.Name == n.Name || key == n.Key && (project == p.Name || !p.named && e.Labels[docker.StackLabel] != "")
}

func (s Subnet) pinned() bool {
	p, err := netip.ParsePrefix(s.Subnet)
	return s.Subnet != "" && (err != nil || !p.Addr().IsUnspecified())
}

func (s Subnet) isIPv4() bool {
	return !strings.Contains(s.Subnet, ":")
}

// effectiveOptions returns the options to judge by. The plugin knows only what
// it is told, but a network that will never reach it is judged for what it is.
func (n Network) effectiveOptions() map[string]string {
	options := n.PinOptions()
	if !n.Ours() && (ipam.Network{Driver: n.Driver}).OnLAN() {
		options[ipam.DriverOption] = n.Driver
	}
	return options
}

func (n Network) finding(code api.Code, severity api.Severity, message string, fix ...string) api.Finding {
	return api.Finding{Code: code, Severity: severity, File: n.File, Network: n.Key, Message: message, Fix: fix}
}

// naming returns the lines that give the network an IPAM driver.
func (n Network) naming(driver string) []string {
	key := n.Key
	if !regexp.MustCompile(`^[a-zA-Z][\w.-]*$`).MatchString(key) {
		key = strconv.Quote(key)
	}
	return []string{"networks:", "  " + key + ":", "    ipam:", "      driver: " + driver}
}

// rejections returns what the engine itself would not take, whatever the host looks like.
func (n Network) rejections(takesHostBits bool) (found []api.Finding) {
	rejected := func(format string, args ...any) {
		found = append(found, n.finding(api.PinInvalid, api.Error, fmt.Sprintf(format, args...)))
	}
	var pinned []netip.Prefix
	for _, s := range n.Written {
		subnet, err := netip.ParsePrefix(s.Subnet)
		if err != nil {
			return found // The advisor says what is wrong with it.
		}
		within, _ := netip.ParsePrefix(s.Range)
		for _, p := range []netip.Prefix{subnet, within} {
			if p == p.Masked() {
				continue
			}
			if rejected("%s has host bits set, which Docker rejects from version 25; write %s", p, p.Masked()); takesHostBits {
				found[len(found)-1].Severity = api.Note
			}
		}
		if !s.pinned() {
			continue
		}
		pinned = append(pinned, subnet)
		for _, what := range slices.Sorted(maps.Keys(s.Within)) {
			if addr, _ := netip.ParseAddr(s.Within[what]); s.Within[what] != "" && !subnet.Contains(addr) {
				rejected("%s, %s, is not an address of subnet %s, so Docker rejects the network; change or omit it", what, text.Quote(s.Within[what]), subnet.Masked())
			}
		}
	}
	for _, addr := range n.Fixed {
		if !slices.ContainsFunc(pinned, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			rejected("the fixed address %s is in none of its pinned subnets, so Docker does not start that service; change the address, or pin a subnet around it", addr)
		}
	}
	return found
}

// dropped warns of IPAM options that would never reach the engine, and says what does.
func (n Network) dropped(version string) api.Finding {
	instead := map[string]string{
		"allow-overlap":  "add the subnet to the setting ALLOW_OVERLAP",
		"network-driver": "leave out ipam.driver, since Docker's own serves a LAN well",
		"size":           "write 'config: [{subnet: 0.0.0.0/N}]'",
	}
	message := fmt.Sprintf("Compose %s drops ipam.options, so the network is judged without them; use Compose 5.5.1 or later", version)
	for _, name := range slices.Sorted(maps.Keys(n.effectiveOptions())) {
		if _, given := n.IPAM.Options[name]; given && instead[name] != "" {
			message += fmt.Sprintf(", or for %s, %s", name, instead[name])
		}
	}
	return n.finding(api.OptionsDropped, api.Warning, message)
}
