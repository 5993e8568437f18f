package settings

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"safe-ipam/internal/text"
)

// This file is the one rule for where a setting comes from. A process is started with the
// value of its flag, or else of its environment variable. The set command overrides that,
// until the process is next started with another value. Empty means the default.

// A Start is the settings that a process is started with.
type Start struct {
	Values Raw `json:"values"`
	// Flagged names those that came from flags, and not from the environment.
	Flagged []Name `json:"flagged,omitempty"`
}

// ReadStart takes the named settings from a command's flags, or else from an environment.
func ReadStart(names []Name, flags *pflag.FlagSet, getenv func(string) string) Start {
	start := Start{Values: Raw{}}
	for _, name := range names {
		if flags.Changed(name.Flag()) {
			start.Values[name] = flags.Lookup(name.Flag()).Value.String()
			start.Flagged = append(start.Flagged, name)
		} else {
			start.Values[name] = getenv(string(name))
		}
	}
	return start
}

// Stored is what is kept of the settings, so that the last change wins whichever
// way it was made. Its methods return a changed copy.
type Stored struct {
	// Started holds the environment or flags that the driver and the agent were
	// last started with.
	Started Raw `json:"started,omitempty"`
	// Set holds the values from the set command since then.
	Set Raw `json:"set,omitempty"`
}

func (s Stored) clone() Stored {
	c := Stored{Raw{}, Raw{}}
	maps.Copy(c.Started, s.Started)
	maps.Copy(c.Set, s.Set)
	return c
}

// Equal reports whether the two hold the same.
func (s Stored) Equal(other Stored) bool {
	return maps.Equal(s.Started, other.Started) && maps.Equal(s.Set, other.Set)
}

// StartedWith notes the values that a process was started with. One that has
// changed replaces what was set.
func (s Stored) StartedWith(values Raw) Stored {
	changed := maps.Clone(values)
	maps.DeleteFunc(changed, func(name Name, value string) bool { return value == s.Started[name] })
	return s.Overruled(changed)
}

// Overruled is StartedWith for values that are meant even if they have not changed.
func (s Stored) Overruled(values Raw) Stored {
	s = s.clone()
	for name, value := range values {
		delete(s.Set, name)
		if s.Started[name] = value; value == "" {
			delete(s.Started, name)
		}
	}
	return s
}

// InForce returns the value of each setting.
func (s Stored) InForce() Raw {
	raw := s.clone().Started
	maps.Copy(raw, s.Set)
	return raw
}

// Edited makes all of the edits, or fails.
func (s Stored) Edited(edits []Edit) (Stored, error) {
	s = s.clone()
	for _, e := range edits {
		value, err := e.apply(s.InForce()[e.Name])
		if err != nil {
			return Stored{}, err
		}
		if s.Set[e.Name] = value; e.Name.Same(value, s.Started[e.Name]) {
			delete(s.Set, e.Name)
		}
	}
	return s, nil
}

// A Source says where a value came from.
type Source string

// The sources.
const (
	FromDefault     Source = "default"
	FromEnvironment Source = "environment"
	FromFlag        Source = "flag"
	FromSet         Source = "set"
)

// A Value is a setting as it is in force.
type Value struct {
	Name   Name   `json:"name"`
	Value  string `json:"value"`
	Source Source `json:"source"`
}

// Values describes every setting. Flagged names those that were started as flags.
func (s Stored) Values(flagged []Name) (values []Value) {
	inForce := s.InForce()
	for _, name := range AllNames() {
		v := Value{name, inForce[name], FromEnvironment}
		switch _, set := s.Set[name]; {
		case set:
			v.Source = FromSet
		case v.Value == "":
			v.Source = FromDefault
		case slices.Contains(flagged, name):
			v.Source = FromFlag
		}
		values = append(values, v)
	}
	return values
}

// An Op is what an edit does with its value.
type Op string

// The ops. Add and Remove are for lists.
const (
	Assign Op = "="
	Add    Op = "+="
	Remove Op = "-="
)

// An Edit is one argument of the set command.
type Edit struct {
	Name  Name   `json:"name"`
	Op    Op     `json:"op"`
	Value string `json:"value"`
}

// ParseEdit parses NAME=VALUE, NAME+=VALUE or NAME-=VALUE, and checks the value.
func ParseEdit(s string) (Edit, error) {
	name, value, found := strings.Cut(s, "=")
	if !found {
		return Edit{}, fmt.Errorf("%s is not NAME=VALUE; quote a value that has spaces, and write NAME= for the default", text.Quote(s))
	}
	e := Edit{Name(name), Assign, value}
	for _, op := range []Op{Add, Remove} {
		if name, found := strings.CutSuffix(name, string(op[0])); found {
			e.Name, e.Op = Name(name), op
		}
	}
	_, err := e.Name.entries(value)
	return e, err
}

// Check says what is wrong with a value of the setting, if anything is.
func (n Name) Check(value string) error {
	_, err := n.entries(value)
	return err
}

// Same reports whether two values are good, and differ at most in spelling.
func (n Name) Same(a, b string) bool {
	first, errA := n.entries(a)
	second, errB := n.entries(b)
	return errA == nil && errB == nil && slices.Equal(first, second)
}

// An entry is a part of a value, in the one spelling that is stored.
type entry struct {
	text string
	span netip.Prefix // if the setting is a list
}

func poolEntries(pools []Pool) (entries []entry) {
	for _, p := range pools {
		entries = append(entries, entry{p.String(), p.Base})
	}
	return entries
}

func (n Name) entries(value string) (entries []entry, err error) {
	switch n {
	case Pools:
		var pools []Pool
		pools, err = parsePools(value)
		entries = poolEntries(pools)
	case Exclude, IgnoreRoutes, AllowOverlap:
		var prefixes []netip.Prefix
		prefixes, err = ParseList(value)
		for _, p := range prefixes {
			entries = append(entries, entry{p.String(), p})
		}
	case LogLevel:
		_, err = parseLevel(value)
		entries = []entry{{text: strings.ToLower(strings.Join(fields(value), ""))}}
	case Metrics:
		value, err = ParseListenAddress(value)
		entries = []entry{{text: value}}
	case AutoMove:
		var on bool
		if on, err = ParseSwitch(value); len(fields(value)) > 0 {
			entries = []entry{{text: strconv.FormatBool(on)}}
		}
	default:
		return nil, unknown(n)
	}
	if err != nil {
		return nil, fmt.Errorf("bad setting %s: %w", n, err)
	}
	return entries, nil
}

// apply returns the value that the edit makes of the current one.
func (e Edit) apply(current string) (string, error) {
	entries, err := e.Name.entries(e.Value)
	if err == nil && e.Op != Assign {
		entries, err = e.editList(current, entries)
	}
	var parts []string
	for _, entry := range entries {
		parts = append(parts, entry.text)
	}
	return strings.Join(parts, ","), err
}

func (e Edit) editList(current string, given []entry) ([]entry, error) {
	if e.Name == LogLevel || slices.Contains(AgentNames(), e.Name) || e.Op != Add && e.Op != Remove {
		return nil, fmt.Errorf("%s takes no %s; write %[1]s=VALUE", e.Name, text.Quote(string(e.Op)))
	}
	before, err := e.Name.entries(current)
	if err != nil {
		return nil, fmt.Errorf("%w; give the whole list, with %s=", err, e.Name)
	}
	isIPv4 := func(en entry) bool { return en.span.Addr().Is4() }
	list := slices.Clone(before)
	// The default pools are in force, so they are what is edited.
	editsDefaults := e.Name == Pools && !slices.ContainsFunc(list, isIPv4) && slices.ContainsFunc(given, isIPv4)
	if editsDefaults {
		defaults := poolEntries(defaultPools())
		// The pool that the built-in driver has too goes last, as it does in the choice of a block.
		list = append([]entry{defaults[0], defaults[2], defaults[1]}, list...)
	}

	unedited := slices.Clone(list)
	for _, g := range given {
		same := slices.IndexFunc(list, func(en entry) bool { return en.span == g.span })
		near := slices.IndexFunc(list, func(en entry) bool { return en.span.Overlaps(g.span) })
		switch {
		case e.Op == Add && same >= 0:
			list[same] = g
		case e.Op == Add:
			list = append(list, g)
		case same >= 0:
			list = slices.DeleteFunc(list, func(en entry) bool { return en.span == g.span })
		case near >= 0:
			return nil, fmt.Errorf("%s has no entry %s, but it has %s; only a whole entry can be removed", e.Name, g.span, list[near].span)
		}
	}
	switch {
	case slices.Equal(list, unedited):
		return before, nil
	case e.Name == Pools && slices.ContainsFunc(given, isIPv4) && !slices.ContainsFunc(list, isIPv4):
		return nil, fmt.Errorf("that would leave %s no IPv4 pool; add another first, or write %[1]s= for the defaults", e.Name)
	}
	return list, nil
}
