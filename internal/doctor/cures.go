package doctor

import (
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/internal/ranges"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
)

// usualDaemonJSON stands in a fix until AddDaemon has found the file that dockerd reads.
const usualDaemonJSON = "/etc/docker/daemon.json"

// cure returns the commands that put a network on a safe subnet.
func (a *audit) cure(s site, c ipam.Conflict) []string {
	switch {
	case s.Network == "bridge" && s.Subnet.Addr().Is6():
		return []string{"safe-ipam pick --ipv6  # make that dockerd's fixed-cidr-v6, and restart Docker"}
	case s.Network == "bridge":
		return a.cureDocker0(c)
	case s.network.Driver != "bridge" || !s.network.Standalone:
		return []string{"safe-ipam pick  # only a plain bridge network can be moved: create this one again on that subnet"}
	case len(s.Fixed) > 0:
		return []string{moveCommand("--renumber ", s.Network) + "  # its fixed addresses keep their offsets; --dry-run lists them"}
	}
	return []string{moveCommand("", s.Network)}
}

func moveCommand(flags, network string) string {
	if strings.HasPrefix(network, "-") {
		flags += "-- "
	}
	return "safe-ipam move " + flags + text.ShellWord(network)
}

func (a *audit) cureDocker0(c ipam.Conflict) (fix []string) {
	write := "sudo safe-ipam daemon-config --merge " + usualDaemonJSON + " --write"
	// daemon-config keeps what looks safe, and sees neither a hidden peer nor this command's flags.
	avoid := c.With.Prefix
	if c.Code == api.PeerShadowed {
		avoid = host.PeerRange(avoid.Addr())
	}
	switch {
	case c.Code != api.PeerShadowed && c.Code != api.ExcludeShadowed:
	case a.plugin == nil:
		write += " --exclude " + avoid.String()
	case !slices.Contains(a.status.Settings.Exclude, avoid):
		fix = a.set("EXCLUDE+=" + avoid.String())
	}
	return append(fix, write, "sudo systemctl restart docker  # stops every container for a moment")
}

// morePools returns the commands that add a range which nothing is known to use.
func (a *audit) morePools(v6 bool) []string {
	used := slices.Concat(a.settings.Bases(), a.settings.Exclude, host.Prefixes(a.status.Obstacles))
	for _, hint := range a.status.Hints {
		used = append(used, hint.Prefix)
	}
	for _, span := range []string{"10.80.0.0/12", "198.18.0.0/15", "172.24.0.0/13"} {
		free, ok := ranges.FirstFree(netipx.RangeOfPrefix(netip.MustParsePrefix(span)), 16, ranges.Of(used...))
		if ok && !v6 && a.canSet() {
			return a.set("POOLS+=" + free.String())
		}
	}
	return []string{"# remove the networks that are not needed, or add a range that your site does not use to POOLS"}
}
