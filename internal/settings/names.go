package settings

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"safe-ipam/internal/text"
)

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
