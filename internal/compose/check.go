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
	"safe-ipam/internal/finding"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
)

// A Report is the outcome of a check.
type Report struct {
	Subnets  []Judged      `json:"subnets"`
	Findings []api.Finding `json:"findings"`
	Skipped  []string      `json:"skipped,omitempty"`
	BadFiles []string      `json:"bad_files,omitempty"`
	// Fix is the one command that cures several of the findings, if there is one.
	Fix string `json:"fix,omitempty"`
}

// A checker judges one project.
type checker struct {
	Report
	project *Project
	site    Site
	grants  []state.Grant // what Subnets would become
}

// Judged is the verdict on one pin.
type Judged struct {
	File     string       `json:"file,omitempty"`
	Network  string       `json:"network,omitempty"`
	Subnet   netip.Prefix `json:"subnet"`
	Accepted bool         `json:"accepted"`
	// Repin says that the cure is another subnet, which check --fix finds.
	Repin bool `json:"-"`
}

// FromSubnets returns a project of nameless networks, one for each subnet.
func FromSubnets(subnets []string, options map[string]string) *Project {
	project := &Project{}
	for _, subnet := range subnets {
		n := Network{Written: []Subnet{{Subnet: subnet}}}
		n.IPAM.Driver = docker.DriverName
		n.IPAM.Options = options
		project.Networks = append(project.Networks, n)
	}
	return project
}

// Check judges a project's networks, whichever IPAM driver they name.
func Check(project *Project, site Site) (Report, error) {
	c := &checker{Report: Report{Subnets: []Judged{}, Findings: []api.Finding{}}, project: project, site: site}
	var pins []ipam.Pin
	var owners []Network
	for _, n := range project.Networks {
		if n.File != "" {
			n = c.review(n)
		}
		for _, pin := range project.pins(n, site) {
			pins = append(pins, pin)
			owners = append(owners, n)
		}
	}

	verdicts, err := site.Advisor.Check(pins)
	if err != nil {
		return Report{}, err
	}
	for i, verdict := range verdicts {
		if err := c.add(owners[i], pins[i], verdict); err != nil {
			return Report{}, err
		}
	}
	c.finish()
	return c.Report, nil
}

// finish names the networks, and notes a fix that several findings share.
func (c *checker) finish() {
	nameNetworks := c.site.Existing.BridgeNamer()
	fix := []string{c.project.Source.Options.FixCommand()}
	var sharing []int
	for i, f := range c.Findings {
		c.Findings[i].Message = nameNetworks(f.Message)
		if slices.Equal(f.Fix, fix) {
			sharing = append(sharing, i)
		}
	}
	if len(sharing) < 2 {
		return
	}
	for _, i := range sharing {
		c.Fix = fix[0]
		c.Findings[i].SharesFix = true
	}
}

// found notes a finding about a network.
func (c *checker) found(n Network, f api.Finding, fix ...string) {
	f.File = n.File
	f.Network = n.Key
	f.Fix = append(f.Fix, fix...)
	c.Findings = append(c.Findings, f)
}

// review reports what a file's network has wrong by itself, and returns it as dockerd would get it.
func (c *checker) review(n Network) Network {
	for _, f := range n.rejections(c.site.TakesHostBits) {
		c.found(n, f)
	}
	pinsIPv4 := slices.ContainsFunc(n.Written, func(s Subnet) bool { return s.isIPv4() && s.pinned() })
	switch automatic := !n.Ours() && !pinsIPv4; {
	case automatic && n.Routes(false) && !c.site.Covered():
		c.found(n, finding.UnpinnedBridge.With(), n.naming(docker.DriverName)...)
	case automatic && n.IsOverlay() && !c.site.SwarmCovered():
		c.found(n, finding.UnpinnedOverlay.With(), n.naming(docker.PluginName)...)
	case n.IsOverlay() && n.IPAM.Driver == docker.DriverName:
		c.found(n, finding.OverlayNeedsTag.With(), n.naming(docker.PluginName)...)
	}
	bare := n
	bare.IPAM.Options = nil
	if !n.IsOverlay() && !maps.Equal(n.effectiveOptions(), bare.effectiveOptions()) && c.site.Compose().DropsOptions() {
		c.found(n, n.dropped(c.site.Compose()))
		n = bare
	}
	if n.Ours() && n.Enabled(false) && !slices.ContainsFunc(n.Written, Subnet.isIPv4) {
		n.Written = append(slices.Clip(n.Written), Subnet{}) // Its options can still be wrong, and the pools full.
	}
	return n
}

// pins returns what to ask the advisor about a network.
func (p *Project) pins(n Network, site Site) (pins []ipam.Pin) {
	ours := n.Ours()
	for _, s := range n.Written {
		pin := p.pin(n, s, site.Existing)
		// Of a new network the plugin is told no address, and goes by what it remembers.
		pin.Planned = n.Fixed
		if pin.Bridges != nil || !site.IsPlugin || !ours {
			pin.Fixed = append(append([]netip.Addr{}, n.Fixed...), pin.Fixed...)
		}
		// A network that has its block already needs no room for another.
		if _, err := ipam.ParsePin(pin); s.pinned() || ours && (err != nil || len(pin.Replaces) == 0) {
			pins = append(pins, pin)
		}
	}
	return pins
}

func (c *checker) add(n Network, pin ipam.Pin, verdict ipam.Verdict) error {
	c.Skipped = verdict.Skipped
	c.BadFiles = verdict.BadFiles
	judged := Judged{File: n.File, Network: n.Key, Subnet: verdict.Subnet, Accepted: verdict.Accepted}
	found := func(f api.Finding, repin bool) {
		f.Subnet = verdict.Subnet
		if repin {
			f.Fix = []string{c.project.Source.Options.FixCommand()}
			judged.Repin = true
		}
		c.found(n, f)
	}
	pinned := Subnet{Subnet: pin.Subnet}.pinned()
	if !verdict.Accepted {
		f, repin, err := c.advise(n, pin, verdict)
		if err != nil {
			return err
		}
		found(f, repin)
	}
	for _, warning := range verdict.Warnings {
		if pinned || verdict.Captured {
			found(finding.PinRisky.With(warning), false)
		}
	}
	if !pinned || !verdict.Subnet.IsValid() {
		return nil
	}
	network := ipam.Network{Subnet: verdict.Subnet, Options: pin.Options}
	within, _ := netip.ParsePrefix(pin.Range)
	id, _ := state.NewGrantID(verdict.Subnet, within)
	if (ipam.Network{Driver: n.Driver}).OnLAN() { // dockerd lets no two bridges split a subnet.
		network.Range = id.Range
	}
	if earlier, taken := c.takenBy(network); taken {
		other := earlier.Subnet.String()
		if earlier.Network != "" {
			other += fmt.Sprintf(" of network %s in %s", earlier.Network, earlier.File)
		}
		found(finding.PinsOverlap.With(judged.Subnet, other), false)
		judged.Accepted = false
	}
	c.Subnets = append(c.Subnets, judged)
	c.grants = append(c.grants, state.Grant{ID: state.GrantID{Subnet: judged.Subnet, Range: id.Range}, LAN: network.OnLAN()})
	return nil
}

// takenBy returns an earlier pin that would be in the network's way once granted.
func (c *checker) takenBy(n ipam.Network) (Judged, bool) {
	for _, conflict := range ipam.Judge(n, ipam.View{Grants: c.grants}) {
		if conflict.Code == codes.SubnetTaken {
			return c.Subnets[slices.IndexFunc(c.Subnets, func(j Judged) bool { return j.Subnet == conflict.With.Prefix })], true
		}
	}
	return Judged{}, false
}

// pin describes one of n's subnets, with the existing networks that deploying n
// would keep or replace.
func (p *Project) pin(n Network, s Subnet, existing docker.Networks) ipam.Pin {
	var config docker.IPAMConfig
	config.Subnet, _ = netip.ParsePrefix(s.Subnet)
	config.IPRange, _ = netip.ParsePrefix(s.Range)
	config.Gateway, _ = netip.ParseAddr(s.Within[gateway])
	pin := n.Pin(config)
	pin.Subnet = s.Subnet
	pin.Range = s.Range
	pin.Options = n.effectiveOptions()
	pin.Overlay = n.IsOverlay()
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
			pin.Replaces = append(pin.Replaces, own.Subnet)
			pin.Fixed = append(pin.Fixed, own.Addresses()...)
		}
	}
	return pin
}

// owns reports whether an existing network is n. Unless a stack's name is given, it may be any.
func (p *Project) owns(n Network, e docker.Network) bool {
	project, key := e.ComposeKey()
	isProjects := project == p.Name || !p.named && e.Labels[docker.StackLabel] != ""
	return e.Name == n.Name || isProjects && key != "" && key == n.Key
}

// Deployed returns the existing networks that are n.
func (p *Project) Deployed(n Network, existing docker.Networks) docker.Networks {
	return existing.Where(func(e docker.Network) bool { return p.owns(n, e) })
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

// naming returns the lines that give the network an IPAM driver.
func (n Network) naming(driver string) []string {
	key := n.Key
	if !regexp.MustCompile(`^[a-zA-Z][\w.-]*$`).MatchString(key) {
		key = strconv.Quote(key)
	}
	return []string{"networks:", "  " + key + ":", "    ipam:", "      driver: " + driver}
}

// rejections returns what dockerd itself would not take, whatever the host looks like.
func (n Network) rejections(takesHostBits bool) (found []api.Finding) {
	var pinned []netip.Prefix
	for _, s := range n.Written {
		subnet, err := netip.ParsePrefix(s.Subnet)
		if err != nil {
			return found // The advisor says what is wrong with it.
		}
		within, _ := netip.ParsePrefix(s.Range)
		for _, p := range []netip.Prefix{subnet, within} {
			if p != p.Masked() {
				found = append(found, finding.HostBits.With(p, p.Masked()).NoteIf(takesHostBits))
			}
		}
		if !s.pinned() {
			continue
		}
		pinned = append(pinned, subnet)
		for _, what := range slices.Sorted(maps.Keys(s.Within)) {
			if addr, _ := netip.ParseAddr(s.Within[what]); s.Within[what] != "" && !subnet.Contains(addr) {
				found = append(found, finding.OutsideSubnet.With(what, text.Quote(s.Within[what]), subnet.Masked()))
			}
		}
	}
	for _, addr := range n.Fixed {
		if !slices.ContainsFunc(pinned, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			found = append(found, finding.FixedOutsideSubnets.With(addr))
		}
	}
	return found
}

// dropped warns of IPAM options that would never reach dockerd, and says what does.
func (n Network) dropped(version Version) api.Finding {
	instead := map[string]string{
		"allow-overlap":  "add the subnet to the setting ALLOW_OVERLAP",
		"network-driver": "leave out ipam.driver, since Docker's own serves a LAN well",
		"size":           "write 'config: [{subnet: 0.0.0.0/N}]'",
	}
	var otherwise string
	for _, name := range slices.Sorted(maps.Keys(n.effectiveOptions())) {
		if _, given := n.IPAM.Options[name]; given && instead[name] != "" {
			otherwise += fmt.Sprintf(", or for %s, %s", name, instead[name])
		}
	}
	return finding.OptionsDropped.With(version, otherwise)
}
