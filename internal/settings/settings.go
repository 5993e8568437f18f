// Package settings parses what the operator configures.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// Raw holds settings as they were typed. Empty means the default.
type Raw map[Name]string

// Settings are the parsed settings.
type Settings struct {
	// Pools has the defaults for IPv4 filled in. The default for IPv6 is made
	// for each installation, so it is part of the state.
	Pools         []cidr.Pool    `json:"pools"`
	Exclude       []netip.Prefix `json:"exclude"`
	ExcludeFrom   []string       `json:"exclude_from"`
	ExcludeExcept []netip.Prefix `json:"exclude_except"`
	IgnoreRoutes  cidr.List      `json:"ignore_routes"` // sorted
	AllowOverlap  []netip.Prefix `json:"allow_overlap"`
	LogLevel      logrus.Level   `json:"log_level"`
	Mode          ModeValue      `json:"mode"`
	// Excluded is what EXCLUDE, the range files and EXCLUDE_EXCEPT come to. Decisions go by it alone.
	Excluded ipam.Exclusions `json:"-"`
	Files    Files           `json:"-"`
	// Err names every bad setting and its likely fix. The rest still holds,
	// because a bad setting must not stop existing networks.
	Err error  `json:"-"`
	Bad []Name `json:"-"`
}

// Parse never fails: see Settings.Err.
func Parse(raw Raw) (s Settings) {
	var problems []string
	parse := func(name Name) []entry {
		entries, err := name.entries(raw[name])
		if err != nil {
			problems = append(problems, err.Error())
			s.Bad = append(s.Bad, name)
		}
		return entries
	}
	for _, e := range parse(Pools) {
		s.Pools = append(s.Pools, e.Pool)
	}
	if s.Bad == nil && !slices.ContainsFunc(s.Pools, func(p cidr.Pool) bool { return p.Base.Addr().Is4() }) {
		s.Pools = append(ipam.DefaultPools(), s.Pools...)
	}
	s.Exclude = spans(parse(Exclude))
	s.IgnoreRoutes = cidr.ListOf(spans(parse(IgnoreRoutes)))
	s.AllowOverlap = spans(parse(AllowOverlap))
	s.ExcludeFrom = texts(parse(ExcludeFrom))
	s.ExcludeExcept = spans(parse(ExcludeExcept))
	s.Mode = cmp.Or(ModeValue(spell(parse(Mode))), Enforce)
	parse(LogLevel)
	s.LogLevel, _ = parseLevel(raw[LogLevel])
	if problems != nil {
		s.Err = errors.New(strings.Join(problems, "; "))
	}
	return s.With(Files{})
}

// With returns the settings with the ranges of these files, and of no others.
func (s Settings) With(files Files) Settings {
	s.Files = files
	s.Excluded = newExclusions(s.Exclude, files.Ranges, s.ExcludeExcept)
	return s
}

// Given is what a command adds to the settings, for itself alone.
type Given struct {
	Lists Raw `json:"lists,omitempty"`
	// Files holds the range files of its EXCLUDE_FROM.
	Files []RangeFile `json:"range_files,omitempty"`
}

// Plus returns the settings with a command's added. Its pools come first.
func (s Settings) Plus(given Given) Settings {
	if len(given.Lists)+len(given.Files) == 0 {
		return s
	}
	more := Parse(given.Lists)
	pools, _ := Pools.entries(given.Lists[Pools])
	s.Pools = union(more.Pools[len(more.Pools)-len(pools):], s.Pools) // The defaults are not given.
	s.ExcludeFrom = union(s.ExcludeFrom, more.ExcludeFrom)
	s.ExcludeExcept = union(s.ExcludeExcept, more.ExcludeExcept)
	s.Exclude = union(s.Exclude, more.Exclude)
	s.AllowOverlap = union(s.AllowOverlap, more.AllowOverlap)
	s.IgnoreRoutes = cidr.ListOf(union(s.IgnoreRoutes, more.IgnoreRoutes))
	s.Err = cmp.Or(s.Err, more.Err)
	if len(more.Exclude)+len(more.ExcludeExcept)+len(given.Files) > 0 { // The sort is slow with long lists.
		s.Excluded = newExclusions(s.Exclude, slices.Concat(s.Files.Ranges, given.Files), s.ExcludeExcept)
	}
	return s
}

func union[T comparable](first, second []T) []T {
	seen := map[T]bool{}
	return slices.DeleteFunc(append(append([]T{}, first...), second...), func(item T) (repeated bool) {
		repeated = seen[item]
		seen[item] = true
		return repeated
	})
}

// GoodPart returns what holds of a setting, whatever else is wrong with it.
func (s Settings) GoodPart(n Name) string {
	var good []string
	for _, p := range map[Name][]netip.Prefix{
		Exclude:       s.Exclude,
		ExcludeExcept: s.ExcludeExcept,
		IgnoreRoutes:  s.IgnoreRoutes,
		AllowOverlap:  s.AllowOverlap,
	}[n] {
		good = append(good, p.String())
	}
	return strings.Join(good, ",")
}

func parseLevel(value string) (logrus.Level, error) {
	name := strings.Join(text.Fields(value), " ")
	if name == "" {
		return logrus.InfoLevel, nil
	}
	level, err := logrus.ParseLevel(name)
	if err != nil {
		return logrus.InfoLevel, fmt.Errorf("%s is not a level: use debug, info, warning or error", text.Quote(value))
	}
	return level, nil
}

// A ModeValue says whether safe-ipam acts on its judgement.
type ModeValue string

// The values of MODE.
const (
	Enforce ModeValue = "enforce"
	// Warn only logs and counts what Enforce would do.
	Warn ModeValue = "warn"
)

func parseMode(value string) (ModeValue, error) {
	switch mode := ModeValue(strings.ToLower(strings.Join(text.Fields(value), " "))); mode {
	case "", Enforce, Warn:
		return mode, nil
	}
	return "", fmt.Errorf("%s is not %s or %s", text.Quote(value), Enforce, Warn)
}

// Warns reports whether MODE is warn. A bad value is not.
func (raw Raw) Warns() bool {
	mode, _ := parseMode(raw[Mode])
	return mode == Warn
}

// parsePaths splits a list of paths, which may have spaces in them, and makes each absolute.
func parsePaths(list string) (paths []string) {
	for _, path := range SplitPaths(list) {
		path, _ = filepath.Abs(path)
		paths = append(paths, path)
	}
	return paths
}

// SplitPaths returns the entries of a value of EXCLUDE_FROM, as they are given.
func SplitPaths(list string) (paths []string) {
	for _, path := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == '\n' }) {
		path = strings.Trim(strings.TrimSpace(path), text.Quotes)
		if path != "" && list != None {
			paths = append(paths, path)
		}
	}
	return paths
}

// ParseListenAddress parses the value of METRICS. Empty means off.
func ParseListenAddress(value string) (string, error) {
	value = strings.Trim(strings.TrimSpace(value), text.Quotes)
	if value == "" {
		return "", nil
	}
	host, port, _ := net.SplitHostPort(value)
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 || !regexp.MustCompile(`^[\w.:%-]*$`).MatchString(host) {
		return "", fmt.Errorf("%s is not HOST:PORT: write it like 127.0.0.1:9477, or :9477 for every address", text.Quote(value))
	}
	return value, nil
}

// ParseSwitch parses the value of AUTO_MOVE or PROTECT_HOST. Empty means off.
func ParseSwitch(value string) (bool, error) {
	on, err := strconv.ParseBool(cmp.Or(strings.Join(text.Fields(value), " "), "false"))
	if err != nil {
		return false, fmt.Errorf("%s is not true or false", text.Quote(value))
	}
	return on, nil
}

// IsOn reports whether a setting that is a switch is on. A bad value is not.
func (raw Raw) IsOn(name Name) bool {
	on, _ := ParseSwitch(raw[name])
	return on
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

func newExclusions(listed []netip.Prefix, files []RangeFile, holes []netip.Prefix) ipam.Exclusions {
	list := func() []host.Exclusion {
		count := len(listed)
		for _, f := range files {
			count += len(f.Ranges)
		}
		entries := make([]host.Exclusion, 0, count)
		for _, f := range files {
			for _, r := range f.Ranges {
				entries = append(entries, host.Exclusion{Prefix: r.Prefix, File: f.Path, Label: r.Label})
			}
		}
		for _, p := range listed {
			entries = append(entries, host.Exclusion{Prefix: p})
		}
		return entries
	}
	return ipam.NewExclusions(list, holes)
}

// Policy returns the part of the settings that decisions go by.
func (s Settings) Policy() ipam.Policy {
	return ipam.Policy{
		Pools:        s.Pools,
		IgnoreRoutes: s.IgnoreRoutes,
		AllowOverlap: s.AllowOverlap,
		Excluded:     s.Excluded,
		Fault:        s.Err,
		BadFiles:     s.Files.Problems(),
	}
}
