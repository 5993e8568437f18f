package compose

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/ranges"
)

func (n Network) finding(code api.Code, severity api.Severity, message string, fix ...string) api.Finding {
	return api.Finding{Code: code, Severity: severity, File: n.File, Network: n.Key, Message: message, Fix: fix}
}

func (n Network) unprotected() api.Finding {
	return n.finding(api.Unprotected, api.Warning,
		"it has no pinned IPv4 subnet and does not name safe-ipam, so Docker may give it a range that is in use; turn the guard on, or add these lines",
		n.naming(docker.DriverName)...)
}

// swarmFindings returns what an overlay has wrong by itself.
func (n Network) swarmFindings(covered func() bool) []api.Finding {
	switch {
	case n.IPAM.Driver == docker.DriverName:
		return []api.Finding{n.finding(api.PinInvalid, api.Error, "Swarm takes only the plugin's tagged name, so Docker rejects the network; write this", n.naming(docker.PluginName)...)}
	case !n.Ours() && !n.pinsIPv4() && !covered():
		return []api.Finding{n.finding(api.Unprotected, api.Warning,
			"it has no pinned IPv4 subnet and does not name safe-ipam, so Swarm may give it a range that its containers need; add these lines", n.naming(docker.PluginName)...)}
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

// StalePins says which pins would bring a moved network's old subnets back. It takes the labels of
// the network and then those of its containers, which alone name the project's files.
func StalePins(ctx context.Context, labels []map[string]string, shifts []ranges.Shift) (notes []string) {
	const prefix = docker.ComposeLabel
	name, key := labels[0][prefix+"project"], labels[0][prefix+"network"]
	if name == "" || len(shifts) == 0 {
		return nil
	}
	unknown := []string{fmt.Sprintf("the files of Compose project %s cannot be read; if one pins %s, remove the pin, or the next 'down' and 'up' brings it back", name, shifts[0].From)}
	i := slices.IndexFunc(labels, func(l map[string]string) bool {
		return l[prefix+"project"] == name && l[prefix+"project.config_files"] != ""
	})
	if i < 0 {
		return unknown
	}
	dir := labels[i][prefix+"project.working_dir"]
	files, ok := regularFiles(dir, labels[i][prefix+"project.config_files"])
	envFiles, envOK := regularFiles(dir, labels[i][prefix+"project.environment_file"])
	if !ok || !envOK {
		return unknown
	}
	project, err := Load(ctx, Options{Files: files, EnvFiles: envFiles, ProjectName: name, Dir: dir})
	if err != nil {
		return unknown
	}
	for _, n := range project.Networks {
		for _, s := range n.Written {
			pin, _ := netip.ParsePrefix(s.Subnet)
			if i := slices.IndexFunc(shifts, func(shift ranges.Shift) bool { return shift.From == pin.Masked() }); i >= 0 && n.Key == key {
				notes = append(notes, fmt.Sprintf("%s pins %s, so the next 'down' and 'up' brings it back; remove the pin, or make it %s", n.File, pin, shifts[i].To))
			}
		}
	}
	return notes
}

// regularFiles resolves a label's list. It may name standard input or a pipe, which must not be waited for.
func regularFiles(dir, list string) (paths []string, _ bool) {
	for _, path := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) {
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			return nil, false
		}
		paths = append(paths, path)
	}
	return paths, true
}
