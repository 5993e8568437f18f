package references

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/ranges"
)

// InContainers returns the references in the containers' variables, extra_hosts, dns and published addresses.
func InContainers(containers []docker.ContainerSettings) (found []Reference) {
	for _, c := range containers {
		add := func(what string, written []netip.Prefix) {
			if place := fmt.Sprintf("%s of container %s", what, text.Plain(c.Name)); len(written) > 0 {
				found = append(found, Reference{Place: place, Ranges: written, Command: "docker inspect " + text.ShellWord(c.Name), Group: place})
			}
		}
		for _, variable := range c.Env {
			name, value, _ := strings.Cut(variable, "=")
			add("the variable "+text.Plain(name), rangesIn(value))
		}
		add("extra_hosts", Singles(c.ExtraHosts...))
		add("dns", Singles(c.DNS...))
		add("a published port", Singles(c.Published...))
	}
	return found
}

// addressLike matches a run of the characters that an address, a port and a prefix length are made of.
var addressLike = regexp.MustCompile(`(\d+(?:\.\d+){3,}|[[:xdigit:]]*:[[:xdigit:]]*:[[:xdigit:]:]*)(/\d+)?`)

// rangesIn returns the addresses and ranges in any text, such as a URL or a list.
func rangesIn(value string) (found []netip.Prefix) {
	for _, match := range addressLike.FindAllStringSubmatch(value, -1) {
		addr, err := netip.ParseAddr(match[1])
		if err != nil {
			continue
		}
		// What follows the slash may also be a URL's path, as in redis://172.18.0.1/0.
		p, err := netip.ParsePrefix(match[0])
		if err != nil || p.Bits() < 7 && p != p.Masked() {
			p = ranges.Single(addr)
		}
		found = append(found, p.Masked())
	}
	return found
}
