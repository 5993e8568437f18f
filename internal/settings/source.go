package settings

import (
	"maps"
	"slices"

	"github.com/spf13/pflag"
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
