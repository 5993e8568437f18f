package routes

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"strings"
)

// NameServers reads the host's, and those behind the local stub of systemd-resolved, NetworkManager
// or dnsmasq. A managed driver sees only /etc/resolv.conf as it was at its start, and hears of the rest
// from the agent, which if it is managed too has the host's /run at /run/engine.
func NameServers() (servers []netip.Addr, failures error) {
	paths := []string{"/etc/resolv.conf"}
	for _, name := range []string{
		"systemd/resolve/resolv.conf", "NetworkManager/resolv.conf", "NetworkManager/no-stub-resolv.conf", "resolvconf/resolv.conf", "dnsmasq/resolv.conf",
	} {
		paths = append(paths, "/run/"+name, "/run/engine/"+name)
	}
	for _, path := range paths {
		conf, err := os.ReadFile(path)
		if servers = append(servers, nameServers(string(conf))...); !errors.Is(err, fs.ErrNotExist) {
			failures = errors.Join(failures, err)
		}
	}
	return servers, failures
}

func nameServers(conf string) (servers []netip.Addr) {
	for line := range strings.Lines(strings.TrimPrefix(conf, "\ufeff")) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		if fields := strings.Fields(line); len(fields) >= 2 && fields[0] == "nameserver" {
			if addr, err := netip.ParseAddr(fields[1]); err == nil {
				servers = append(servers, addr.WithZone("").Unmap())
			}
		}
	}
	return servers
}
