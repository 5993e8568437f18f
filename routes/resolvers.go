package routes

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// NameServers reads the host's name servers, and the servers behind the local stub of systemd-resolved, NetworkManager
// or dnsmasq. A managed driver sees only /etc/resolv.conf as it was at its start, and hears of the rest
// from the agent, which if it is managed too has the host's /run at /run/engine.
func NameServers() (servers []netip.Addr, failures error) {
	return readNameServers(append([]string{resolvConf}, upstreamFiles()...))
}

const resolvConf = "/etc/resolv.conf"

func upstreamFiles() (paths []string) {
	for _, name := range []string{
		"systemd/resolve/resolv.conf", "NetworkManager/resolv.conf", "NetworkManager/no-stub-resolv.conf", "resolvconf/resolv.conf",
		"dnsmasq/resolv.conf",
	} {
		paths = append(paths, "/run/"+name, "/run/engine/"+name)
	}
	return paths
}

// NameServersInUse returns just the name servers that the host asks now, with the ones behind a local stub in place of
// the stub. It returns none if it cannot tell.
func NameServersInUse() []netip.Addr {
	var direct []netip.Addr
	// A managed plugin keeps the file that it started with, after the host has put another in its place.
	if stat := new(unix.Stat_t); unix.Stat(resolvConf, stat) == nil && stat.Nlink > 0 {
		direct, _ = readNameServers([]string{resolvConf})
	}
	if slices.ContainsFunc(direct, func(server netip.Addr) bool { return !server.IsLoopback() }) {
		return direct
	}
	upstream, err := readNameServers(upstreamFiles())
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(upstream, netip.Addr.IsLoopback)
}

func readNameServers(paths []string) (servers []netip.Addr, failures error) {
	for _, path := range paths {
		conf, err := os.ReadFile(path)
		servers = append(servers, nameServers(string(conf))...)
		if !errors.Is(err, fs.ErrNotExist) {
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
