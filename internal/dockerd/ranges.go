package dockerd

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// Ranges is the part of daemon.json that configures the built-in IPAM driver, which serves
// docker0 and every network that names no other.
type Ranges struct {
	BIP   netip.Prefix `json:"bip"`
	Pools []cidr.Pool  `json:"default-address-pools"`
}

// Flags returns the same as dockerd's arguments.
func (r Ranges) Flags() (flags []string) {
	if r.BIP.IsValid() {
		flags = append(flags, "--bip="+r.BIP.String())
	}
	for _, pool := range r.Pools {
		flags = append(flags, "--default-address-pool="+pool.String())
	}
	return flags
}

// BuiltInBIP returns what docker0 most likely has if nothing says otherwise.
func BuiltInBIP() netip.Prefix {
	return netip.MustParsePrefix("172.17.0.1/16")
}

// MentionsDocker0 reports whether a setting has docker0's usual address.
func (c Config) MentionsDocker0() bool {
	usual := BuiltInBIP().Addr()
	return len(c.File.Mentioning(usual)) > 0 || c.Flags.Mentioning(usual) != ""
}

// NextRanges returns what dockerd would take if it started now.
func (c Config) NextRanges() (next state.DockerdRanges) {
	given := []Setting{BIP}
	if c.given(BIP) == "" {
		given = append(given, FixedCIDR)
	}
	if c.File.Has("ipv6") && string(c.File.values["ipv6"]) == "true" || slices.Contains(c.Flags.args, "--ipv6") {
		given = append(given, BIP6, FixedCIDR6)
	}
	for _, s := range given {
		if p := c.prefix(s); p.IsValid() && cmp.Or(c.given(Bridge), host.DefaultBridge) == host.DefaultBridge {
			next.Docker0 = append(next.Docker0, p.Masked())
		}
	}
	pools, _ := c.Pools() // With bad ones it would not start at all.
	for _, pool := range pools {
		next.Pools = append(next.Pools, pool.Base.Masked())
	}
	return next
}

// Tell passes on to an advisor the next ranges of a dockerd's dockerd, if its settings can be read.
func Tell(advisor api.Advisor, engine docker.Target) (state.DockerdRanges, error) {
	d, err := Find(Search{Engine: engine})
	// as from inside a container
	unseen := d.PID == 0 && d.File.IsAbsent()
	if err != nil || d.FileErr != nil || unseen || engine.Elsewhere() != nil {
		return state.DockerdRanges{}, nil
	}
	next := d.NextRanges()
	return next, advisor.NoteDockerdRanges(next)
}

// Pools returns the IPv4 pools of the file and the flags.
func (c Config) Pools() ([]cidr.Pool, error) {
	pools, err := c.File.Pools()
	for _, flag := range c.Flags.Values(Pools) {
		if base, err := netip.ParsePrefix(regexp.MustCompile(`[\d.]+/\d+`).FindString(flag)); err == nil {
			size, _ := strconv.Atoi(strings.TrimPrefix(regexp.MustCompile(`size=\d+`).FindString(flag), "size="))
			pools = append(pools, cidr.Pool{Base: base, Size: size})
		}
	}
	return pools, err
}

// prefix returns the value of a setting, if the value is a CIDR.
func (c Config) prefix(s Setting) netip.Prefix {
	p, _ := netip.ParsePrefix(c.given(s)) // RangeFault says what is wrong.
	return p
}

// given returns the value of a setting that is text.
func (c Config) given(s Setting) string {
	return last(c.Values(s))
}
