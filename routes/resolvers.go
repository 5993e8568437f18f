package routes

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"safe-ipam/internal/host"
)

func readResolvers(reading *host.Reading) error {
	servers, err := listResolvers()
	for _, addr := range servers {
		reading.Resolver(addr)
	}
	return err
}

// listResolvers reads the name servers. The second file holds the servers
// behind systemd-resolved's stub, and a managed plugin cannot see it.
func listResolvers() (servers []netip.Addr, failures error) {
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		conf, err := os.ReadFile(path)
		if servers = append(servers, nameServers(string(conf))...); !errors.Is(err, fs.ErrNotExist) {
			failures = errors.Join(failures, err)
		}
	}
	slices.SortFunc(servers, netip.Addr.Compare)
	return slices.Compact(servers), failures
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
