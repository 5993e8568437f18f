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
	Pools         Name = "POOLS"
	Exclude       Name = "EXCLUDE"
	ExcludeFrom   Name = "EXCLUDE_FROM"
	ExcludeExcept Name = "EXCLUDE_EXCEPT"
	IgnoreRoutes  Name = "IGNORE_ROUTES"
	AllowOverlap  Name = "ALLOW_OVERLAP"
	Mode          Name = "MODE"
	LogLevel      Name = "LOG_LEVEL"
	Metrics       Name = "METRICS"
	AutoMove      Name = "AUTO_MOVE"
	ProtectHost   Name = "PROTECT_HOST"
)

// Names lists the driver's settings in the order of the manual.
func Names() []Name {
	return []Name{Pools, Exclude, ExcludeFrom, ExcludeExcept, IgnoreRoutes, AllowOverlap, Mode, LogLevel}
}

// AgentNames lists the agent's settings.
func AgentNames() []Name {
	return []Name{Metrics, AutoMove, ProtectHost}
}

// AllNames lists the settings of both.
func AllNames() []Name {
	return slices.Concat(Names(), AgentNames())
}

// IsList reports whether the setting's value is a list.
func (n Name) IsList() bool {
	return slices.Contains([]Name{Pools, Exclude, ExcludeFrom, ExcludeExcept, IgnoreRoutes, AllowOverlap}, n)
}

// Flag returns the name of the setting's command-line flag.
func (n Name) Flag() string {
	return strings.ReplaceAll(strings.ToLower(string(n)), "_", "-")
}

// Description says in one line what the setting does.
func (n Name) Description() string {
	return map[Name]string{
		Pools:         "where blocks come from, in order: CIDR or base=CIDR,size=N",
		Exclude:       "ranges in use that the host cannot see: never chosen, and refused as pins",
		ExcludeFrom:   "files or folders of such ranges, as text, CSV or JSON, besides " + RangeDir,
		ExcludeExcept: "holes in all that is excluded",
		Mode:          "enforce, or warn to only log and count what that would do (default enforce)",
		IgnoreRoutes:  "route destinations, matched exactly, that are not obstacles",
		AllowOverlap:  "pins inside these ranges behave as with allow-overlap=true",
		LogLevel:      "debug, info, warning or error (default info)",
		Metrics:       "HOST:PORT at which the agent serves Prometheus metrics (default off)",
		AutoMove: "true lets the agent move a network that holds a gateway or hides a route, and false none (default: " +
			"only one that is cut off)",
		ProtectHost: "true has the agent steer Docker's choice of subnets, and rescue the default gateway; " +
			"'protect' sets it (default false)",
	}[n]
}

// Resembles returns the setting that n is, or is a likely slip for.
func (n Name) Resembles() (Name, bool) {
	for _, name := range AllNames() {
		if levenshtein.ComputeDistance(n.Flag(), name.Flag()) <= min(2, (len(name)-1)/2) {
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
