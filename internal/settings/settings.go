// Package settings parses what the operator configures.
package settings

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/text"
	"safe-ipam/ipam/ranges"
)

// Raw holds settings as they were typed. Empty means the default.
type Raw map[Name]string

// Settings are the parsed settings.
type Settings struct {
	// Pools has the defaults for IPv4 filled in. The default for IPv6 is made
	// for each installation, so it is part of the state.
	Pools        []Pool         `json:"pools"`
	Exclude      []netip.Prefix `json:"exclude"`
	IgnoreRoutes []netip.Prefix `json:"ignore_routes"`
	AllowOverlap []netip.Prefix `json:"allow_overlap"`
	LogLevel     logrus.Level   `json:"log_level"`
	// Err names every bad setting and its likely fix. The rest still holds,
	// because a bad setting must not stop existing networks.
	Err error  `json:"-"`
	Bad []Name `json:"-"`
}

// Bases returns the ranges of pools.
func Bases(pools []Pool) (bases []netip.Prefix) {
	for _, p := range pools {
		bases = append(bases, p.Base)
	}
	return bases
}

// Parse never fails: see Settings.Err.
func Parse(raw Raw) (s Settings) {
	var problems []string
	for _, name := range Names() {
		if err := name.Check(raw[name]); err != nil {
			problems, s.Bad = append(problems, err.Error()), append(s.Bad, name)
		}
	}
	if problems != nil {
		s.Err = errors.New(strings.Join(problems, "; "))
	}
	s.Exclude, _ = ParseList(raw[Exclude])
	s.IgnoreRoutes, _ = ParseList(raw[IgnoreRoutes])
	s.AllowOverlap, _ = ParseList(raw[AllowOverlap])
	s.LogLevel, _ = parseLevel(raw[LogLevel])
	pools, err := parsePools(raw[Pools])
	if s.Pools = pools; err == nil && !slices.ContainsFunc(pools, func(p Pool) bool { return p.Base.Addr().Is4() }) {
		s.Pools = append(defaultPools(), pools...)
	}
	return s
}

func parseLevel(value string) (logrus.Level, error) {
	name := strings.Join(fields(value), " ")
	if name == "" {
		return logrus.InfoLevel, nil
	}
	level, err := logrus.ParseLevel(name)
	if err != nil {
		return logrus.InfoLevel, fmt.Errorf("%s is not a level: use debug, info, warning or error", text.Quote(value))
	}
	return level, nil
}

// ParseListenAddress parses the value of METRICS. Empty means off.
func ParseListenAddress(value string) (string, error) {
	if value = strings.Trim(strings.TrimSpace(value), quotes); value == "" {
		return "", nil
	}
	host, port, _ := net.SplitHostPort(value)
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 || !regexp.MustCompile(`^[\w.:%-]*$`).MatchString(host) {
		return "", fmt.Errorf("%s is not HOST:PORT: write it like 127.0.0.1:9477, or :9477 for every address", text.Quote(value))
	}
	return value, nil
}

// ParseSwitch parses the value of AUTO_MOVE. Empty means off.
func ParseSwitch(value string) (bool, error) {
	on, err := strconv.ParseBool(cmp.Or(strings.Join(fields(value), " "), "false"))
	if err != nil {
		return false, fmt.Errorf("%s is not true or false", text.Quote(value))
	}
	return on, nil
}

// quotes holds the marks that shells, env files and word processors leave
// around a value.
const quotes = "\"'“”‘’"

// fields splits a list, and drops quotes and brackets around it or its entries.
func fields(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool {
		return unicode.IsSpace(r) || strings.ContainsRune(",;[]\ufeff"+quotes, r)
	})
}

// ParseList parses a list of ranges.
func ParseList(list string) ([]netip.Prefix, error) {
	prefixes := []netip.Prefix{}
	for _, field := range fields(list) {
		p, err := ParseRange(field)
		if err != nil {
			return []netip.Prefix{}, err
		}
		prefixes = append(prefixes, p)
	}
	return prefixes, nil
}

// ParseRange parses a CIDR, or a bare address as that one address.
func ParseRange(s string) (netip.Prefix, error) {
	p, err := ParseSubnet(s)
	if err == nil && p != p.Masked() {
		return netip.Prefix{}, fmt.Errorf("%s has host bits set: did you mean %s?", p, p.Masked())
	}
	return p, err
}

// ParseSubnet is ParseRange for what the engine passes on, where host bits are
// allowed. It leaves them set.
func ParseSubnet(s string) (netip.Prefix, error) {
	address, _, hasLength := strings.Cut(s, "/")
	addr, err := netip.ParseAddr(address)
	switch {
	case err != nil:
		return netip.Prefix{}, fmt.Errorf("%s is not an address or a CIDR: %s", text.Quote(s), guess(s))
	case addr.Zone() != "":
		return netip.Prefix{}, fmt.Errorf("%s has a zone: drop the %% and the interface", text.Quote(s))
	case addr.Is4In6():
		return netip.Prefix{}, fmt.Errorf("%s is IPv4 written as IPv6: write it as %s", text.Quote(s), addr.Unmap())
	case !hasLength:
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	p, err := netip.ParsePrefix(s)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%s has a bad prefix length: use a number from 0 to %d", text.Quote(s), addr.BitLen())
	}
	return p, nil
}

// guess suggests a fix for a range that does not parse, such as 10/8.
func guess(s string) string {
	address, length, _ := strings.Cut(s, "/")
	for range 3 {
		address += ".0"
		if p, err := netip.ParsePrefix(address + "/" + length); err == nil {
			return fmt.Sprintf("did you mean %s?", p.Masked())
		}
	}
	return "write it like 10.20.0.0/16 or fd12:3456::/48"
}

// A Name is a setting's environment variable.
type Name string

// The settings.
const (
	Pools        Name = "POOLS"
	Exclude      Name = "EXCLUDE"
	IgnoreRoutes Name = "IGNORE_ROUTES"
	AllowOverlap Name = "ALLOW_OVERLAP"
	LogLevel     Name = "LOG_LEVEL"
	Metrics      Name = "METRICS"
	AutoMove     Name = "AUTO_MOVE"
)

// Names lists the driver's settings in the order of the manual.
func Names() []Name {
	return []Name{Pools, Exclude, IgnoreRoutes, AllowOverlap, LogLevel}
}

// AgentNames lists the agent's settings.
func AgentNames() []Name {
	return []Name{Metrics, AutoMove}
}

// AllNames lists the settings of both.
func AllNames() []Name {
	return slices.Concat(Names(), AgentNames())
}

// Flag returns the name of the setting's command-line flag.
func (n Name) Flag() string {
	return strings.ReplaceAll(strings.ToLower(string(n)), "_", "-")
}

// Description says in one line what the setting does.
func (n Name) Description() string {
	return map[Name]string{
		Pools:        "where blocks come from, in order: CIDR or base=CIDR,size=N",
		Exclude:      "ranges in use that the host cannot see: never chosen, and refused as pins",
		IgnoreRoutes: "route destinations, matched exactly, that are not obstacles",
		AllowOverlap: "pins inside these ranges behave as with allow-overlap=true",
		LogLevel:     "debug, info, warning or error (default info)",
		Metrics:      "HOST:PORT at which the agent serves Prometheus metrics (default off)",
		AutoMove:     "true lets the agent move a network that swallows a gateway or hides a route (default false)",
	}[n]
}

// Resembles returns the setting that n is, or is a likely slip for.
func (n Name) Resembles() (Name, bool) {
	for _, name := range AllNames() {
		if levenshtein.ComputeDistance(n.Flag(), name.Flag()) <= 2 {
			return name, true
		}
	}
	return "", false
}

func unknown(n Name) error {
	if meant, ok := n.Resembles(); ok {
		return fmt.Errorf("%s is not a setting: did you mean %s?", text.Quote(string(n)), meant)
	}
	return fmt.Errorf("%s is not a setting: use one of %v", text.Quote(string(n)), AllNames())
}

// Check says what is wrong with the first bad value, if there is one.
func (raw Raw) Check() error {
	for _, name := range AllNames() {
		if err := name.Check(raw[name]); err != nil {
			return err
		}
	}
	return nil
}

// A Pool is a range that is cut into blocks. Its JSON is that of an entry of
// Docker's default-address-pools.
type Pool struct {
	Base netip.Prefix `json:"base"`
	Size int          `json:"size"`
}

// NewPool returns a pool with blocks of the default size.
func NewPool(base netip.Prefix) Pool {
	if base.Addr().Is4() {
		return Pool{base, max(24, base.Bits())}
	}
	return Pool{base, max(64, base.Bits())}
}

// String returns the pool as POOLS and dockerd's flag take it.
func (p Pool) String() string {
	return fmt.Sprintf("base=%s,size=%d", p.Base, p.Size)
}

// defaultPools starts clear of the common clouds, clusters and VPNs. The others
// are left when a VPN routes all of 10/8, or all private space.
func defaultPools() []Pool {
	return []Pool{
		NewPool(netip.MustParsePrefix("10.72.0.0/13")),
		NewPool(netip.MustParsePrefix("172.22.0.0/15")),
		NewPool(netip.MustParsePrefix("198.18.0.0/15")),
	}
}

// HasDefaultPools reports whether the IPv4 pools are the default ones.
func (s Settings) HasDefaultPools() bool {
	return slices.Equal(slices.DeleteFunc(slices.Clone(s.Pools), func(p Pool) bool { return p.Base.Addr().Is6() }), defaultPools())
}

// IsBlock reports whether p is one of the blocks that a pool is cut into.
func (s Settings) IsBlock(p netip.Prefix) bool {
	return slices.ContainsFunc(s.Pools, func(pool Pool) bool { return p.Bits() == pool.Size && pool.Base.Contains(p.Addr()) })
}

// Neighbourhoods returns the space in which an obstacle bears on the choice of a block.
func (s Settings) Neighbourhoods() *ranges.Set {
	var around ranges.Set
	for _, pool := range s.Pools {
		around.Add(ranges.Neighbourhood(pool.Base))
	}
	return &around
}

// A poolEntry is a pool as it was typed.
type poolEntry struct {
	Base string      `json:"base"`
	Size json.Number `json:"size"`
}

func parsePools(value string) ([]Pool, error) {
	split := splitPools
	if strings.Contains(value, "{") {
		split = decodePools
	}
	entries, err := split(value)
	if err != nil {
		return nil, err
	}
	var pools []Pool
	for _, entry := range entries {
		pool, err := entry.parse()
		if err != nil {
			return nil, err
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

func (e poolEntry) parse() (Pool, error) {
	if e.Base == "" {
		return Pool{}, errors.New("an entry has no base: write base=10.20.0.0/16,size=24")
	}
	base, err := ParseRange(e.Base)
	if err != nil {
		return Pool{}, err
	}
	if e.Size == "" {
		return NewPool(base), nil
	}
	size, err := strconv.Atoi(strings.TrimPrefix(string(e.Size), "/"))
	if err != nil || size < base.Bits() || size > base.Addr().BitLen() {
		return Pool{}, fmt.Errorf("size %s does not fit %s: use a prefix length from %d to %d",
			text.Quote(string(e.Size)), base, base.Bits(), base.Addr().BitLen())
	}
	return Pool{base, size}, nil
}

// splitPools reads the list form. Commas part both entries and their halves, so
// a size belongs to the base before it, unless that has one already.
func splitPools(value string) ([]poolEntry, error) {
	var entries []poolEntry
	for _, field := range fields(value) {
		key, val, keyed := strings.Cut(field, "=")
		if !keyed {
			key, val = "base", field
		}
		last := len(entries) - 1
		switch key = strings.ToLower(key); {
		case key != "base" && key != "size" || val == "":
			return nil, fmt.Errorf("%s is not understood: write CIDR, or base=CIDR,size=N", text.Quote(field))
		case key == "base" && last >= 0 && entries[last].Base == "":
			entries[last].Base = val
		case key == "base":
			entries = append(entries, poolEntry{Base: val})
		case last >= 0 && entries[last].Size == "":
			entries[last].Size = json.Number(val)
		default:
			entries = append(entries, poolEntry{Size: json.Number(val)})
		}
	}
	return entries, nil
}

// decodePools reads a default-address-pools array, with or without its key.
func decodePools(value string) ([]poolEntry, error) {
	array := strings.TrimFunc(value, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(quotes, r) })
	keyed := regexp.MustCompile(`(?s)^\{?\s*"?default-address-pools"\s*:\s*(\[.*\])\s*,?\s*\}?$`)
	if array = keyed.ReplaceAllString(array, "$1"); !strings.HasPrefix(array, "[") {
		array = "[" + array + "]"
	}
	var entries []poolEntry
	decoder := json.NewDecoder(strings.NewReader(array))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&entries)
	if err == nil && decoder.InputOffset() != int64(len(array)) {
		err = errors.New("text after the array")
	}
	if err != nil {
		return nil, fmt.Errorf(`%s is not a JSON array of pools (%s): write [{"base":"10.20.0.0/16","size":24}], in single quotes in a shell`,
			text.Quote(value), text.Plain(err.Error()))
	}
	return entries, nil
}
