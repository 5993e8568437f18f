package settings

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"safe-ipam/internal/text"
)

// This file is the one rule for where a setting comes from. A process is started with the
// value of its flag, or else of its environment variable; lists add up. The settings file overrides
// that. The set command overrides both, until either next has another value. Empty means the default.

// A Start is the settings that a process is started with.
type Start struct {
	Values Raw `json:"values"`
	// Flagged names the settings that came from flags, and not from the environment.
	Flagged []Name `json:"flagged,omitempty"`
}

// A Flag holds every value that a setting's flag was given.
type Flag []string

// Set implements pflag.Value.
func (f *Flag) Set(value string) error {
	*f = append(*f, value)
	return nil
}

// Type implements pflag.Value.
func (*Flag) Type() string { return "string" }

func (f *Flag) String() string { return strings.Join(*f, ",") }

// ReadStart takes the named settings from a command's flags and an environment. An empty flag adds nothing to a list.
func ReadStart(names []Name, flags *pflag.FlagSet, getenv func(Name) string) Start {
	start := Start{Values: Raw{}}
	for _, name := range names {
		given, _ := flags.Lookup(name.Flag()).Value.(*Flag)
		values := append([]string{getenv(name)}, *given...)
		start.Values[name] = values[len(values)-1]
		flagged := len(values) > 1
		if name.IsList() {
			start.Values[name] = name.join(append(values[1:], values[0]))
			flagged = name.join(values[1:]) != ""
		}
		start.Values[name] = name.absolute(start.Values[name])
		if flagged {
			start.Flagged = append(start.Flagged, name)
		}
	}
	return start
}

// Over returns these values, and the others where it has none. Lists add up, unless its own is cleared.
func (raw Raw) Over(others Raw) Raw {
	sum := Raw{}
	maps.Copy(sum, others)
	for name, value := range raw {
		sum[name] = value
		if name.IsList() && value != "" {
			sum[name] = name.join([]string{value, others[name]})
		}
	}
	return sum
}

// join makes one list of several. A bad one stays as it is, and so is still reported.
func (n Name) join(lists []string) string {
	lists = slices.DeleteFunc(slices.Clone(lists), func(list string) bool { return len(text.Fields(list)) == 0 })
	if len(lists) > 1 {
		for i, list := range lists {
			if entries, err := n.entries(list); err == nil {
				lists[i] = spell(entries)
			}
		}
	}
	return strings.Join(lists, ",")
}

// Variable returns the name of the setting's environment variable that no other program has.
func (n Name) Variable() string {
	return "SAFE_IPAM_" + string(n)
}

// OwnEnv reads a setting from an environment that was made for safe-ipam.
func OwnEnv(n Name) string {
	return cmp.Or(os.Getenv(n.Variable()), os.Getenv(string(n)))
}

// SharedEnv is OwnEnv where other programs may use the bare names. A bad value there is taken for
// theirs, unless it is a list with something like an address in it, and so more likely a slip.
func SharedEnv(n Name) string {
	value := OwnEnv(n)
	if os.Getenv(n.Variable()) != "" || n.Check(value) == nil || n.IsList() && regexp.MustCompile(`\d[./]\d|::`).MatchString(value) {
		return value
	}
	return ""
}

// Stored is what is kept of the settings, so that the last change wins whichever
// way it was made. Its methods return a changed copy.
type Stored struct {
	// Started holds the environment or flags that the driver and the agent were
	// last started with.
	Started Raw `json:"started,omitempty"`
	// File holds the values of the settings file, as it was when last good.
	File Raw `json:"file,omitempty"`
	// Set holds the values from the set command since then.
	Set Raw `json:"set,omitempty"`
	// Lost says that the set values were lost, and that EXCLUDE has not been given again since.
	Lost bool `json:"lost,omitempty"`
	// HadSet says that there have been some. It tells values that were taken back from a state that is new.
	HadSet bool `json:"had_set,omitempty"`
}

func (s Stored) knowsSet() bool {
	return s.HadSet || len(s.Set) > 0
}

// Missing returns the edits that give a new state what the set command had made of an earlier one.
func (s Stored) Missing(earlier Stored) (edits []Edit) {
	if s.knowsSet() || s.Lost {
		return nil
	}
	for name, value := range earlier.Set {
		if earlier.Started[name] == s.Started[name] && !name.Same(value, s.Started[name]) {
			edits = append(edits, Edit{name, Assign, value})
		}
	}
	return edits
}

func (s Stored) clone() Stored {
	c := Stored{Raw{}, maps.Clone(s.File), Raw{}, s.Lost, s.knowsSet()}
	maps.Copy(c.Started, s.Started)
	maps.Copy(c.Set, s.Set)
	return c
}

// Equal reports whether the two hold the same.
func (s Stored) Equal(other Stored) bool {
	return maps.Equal(s.Started, other.Started) && maps.Equal(s.File, other.File) && maps.Equal(s.Set, other.Set) && s.Lost == other.Lost &&
		s.knowsSet() == other.knowsSet()
}

// StartedWith notes the values that a process was started with. One that has
// changed replaces what was set.
func (s Stored) StartedWith(values Raw) Stored {
	changed := maps.Clone(values)
	maps.DeleteFunc(changed, func(name Name, value string) bool { return value == s.Started[name] })
	next := s.Overruled(changed)
	next.Lost = s.Lost // It cannot be told whether a value has changed.
	return next
}

// Overruled is StartedWith for values that are meant even if they have not changed.
func (s Stored) Overruled(values Raw) Stored {
	s = s.clone()
	for name, value := range values {
		delete(s.Set, name)
		s.Lost = s.Lost && name != Exclude
		s.Started[name] = value
		if value == "" {
			delete(s.Started, name)
		}
	}
	return s
}

// Filed notes the values of the settings file. One that has changed replaces what was set.
// One that is gone is gone from the environment too, where an install has copied it there.
func (s Stored) Filed(values Raw) Stored {
	next := s.clone()
	next.File = maps.Clone(values)
	for _, name := range AllNames() {
		was, had := s.File[name]
		now, has := values[name]
		if had == has && name.Same(was, now) {
			continue
		}
		delete(next.Set, name)
		next.Lost = next.Lost && name != Exclude
		if !has && s.Started[name] != "" && name.Same(was, s.Started[name]) {
			next.Set[name] = ""
		}
	}
	return next
}

func (s Stored) beneathSet() Raw {
	raw := s.clone().Started
	maps.Copy(raw, s.File)
	return raw
}

// InForce returns the value of each setting.
func (s Stored) InForce() Raw {
	raw := s.beneathSet()
	maps.Copy(raw, s.Set)
	return raw
}

// A Source says where a value came from.
type Source string

// The sources.
const (
	FromDefault     Source = "default"
	FromEnvironment Source = "environment"
	FromFlag        Source = "flag"
	FromFile        Source = "file"
	FromSet         Source = "set"
)

// A Value is a setting as it is in force.
type Value struct {
	Name   Name   `json:"name"`
	Value  string `json:"value"`
	Source Source `json:"source,omitempty"`
}

// Values describes every setting. Flagged names the settings that were started as flags.
func (s Stored) Values(flagged []Name) (values []Value) {
	inForce := s.InForce()
	for _, name := range AllNames() {
		v := Value{name, inForce[name], FromEnvironment}
		_, filed := s.File[name]
		switch _, set := s.Set[name]; {
		case set:
			v.Source = FromSet
		case filed:
			v.Source = FromFile
		case v.Value == "":
			v.Source = FromDefault
		case slices.Contains(flagged, name):
			v.Source = FromFlag
		}
		values = append(values, v)
	}
	return values
}

// Parsed returns the settings in force.
func (s Stored) Parsed() Settings {
	parsed := Parse(s.InForce())
	if s.Lost && parsed.Err == nil {
		parsed.Err = errLost
		parsed.Bad = []Name{Exclude}
	}
	return parsed
}

var errLost = errors.New("bad setting EXCLUDE: the values from 'safe-ipam set' were lost in a damaged file; " +
	"give them again, and the whole of EXCLUDE even if it is empty")
