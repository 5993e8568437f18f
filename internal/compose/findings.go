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
	"safe-ipam/internal/text"
)

func (n Network) finding(code api.Code, severity api.Severity, message string, fix ...string) api.Finding {
	return api.Finding{Code: code, Severity: severity, File: n.File, Network: n.Key, Message: message, Fix: fix}
}

func (n Network) unprotected() api.Finding {
	return n.finding(api.Unprotected, api.Warning,
		"it has no pinned IPv4 subnet and does not name safe-ipam, so Docker may give it a range that is in use; turn the guard on, or add these lines",
		n.naming(engine.DriverName)...)
}

// swarmFindings returns what an overlay has wrong by itself.
func (n Network) swarmFindings(covered func() bool) []api.Finding {
	switch {
	case n.IPAMDriver == engine.DriverName:
		return []api.Finding{n.finding(api.PinInvalid, api.Error, "Swarm takes only the plugin's tagged name, so Docker rejects the network; write this", n.naming(engine.PluginName)...)}
	case !engine.NamesPlugin(n.IPAMDriver) && !n.pinsIPv4() && !covered():
		return []api.Finding{n.finding(api.Unprotected, api.Warning,
			"it has no pinned IPv4 subnet and does not name safe-ipam, so Swarm may give it a range that its containers need; add these lines", n.naming(engine.PluginName)...)}
	}
	return nil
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
	for _, s := range n.Subnets {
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
		if _, given := n.Options[name]; given && instead[name] != "" {
			message += fmt.Sprintf(", or for %s, %s", name, instead[name])
		}
	}
	return n.finding(api.OptionsDropped, api.Warning, message)
}
