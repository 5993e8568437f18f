package references

import (
	"fmt"
	"net/netip"
	"strings"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
)

// InContainers returns the references in the containers' variables, extra_hosts, dns and published addresses.
func InContainers(containers []docker.ContainerSettings) (found []Reference) {
	for _, c := range containers {
		add := func(what string, written []netip.Prefix) {
			if place := fmt.Sprintf("%s of container %s", what, text.Plain(c.Name)); len(written) > 0 {
				found = append(found, Reference{
					Place:   place,
					Ranges:  written,
					Command: "docker inspect " + text.ShellWord(c.Name),
					Group:   place,
					Project: c.Project,
				})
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
