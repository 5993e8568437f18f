package engine

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"safe-ipam/internal/api"
)

// A Passage says what becomes of the engine's calls.
type Passage string

// The passages.
const (
	Guarded   Passage = "guarded"   // They pass through the guard.
	Unguarded Passage = "unguarded" // They are answered without it.
	Blocked   Passage = "blocked"   // They hang or fail in an authorization plugin.
	Unknown   Passage = "unknown"   // The engine is out of reach, or turns this caller away.
)

// A Probe is the outcome of asking the guard to show itself.
type Probe struct {
	Passage Passage
	// Plugin is the name under which the engine has the guard.
	Plugin string
	// PoolsUnknown says that the guard cannot tell the built-in driver's pools.
	PoolsUnknown bool
	// Err says why the passage is blocked or unknown.
	Err error
}

// Probe makes the one call that the guard always refuses, since a refusal is all that can
// come back from it. That leaves an error line in dockerd's log.
func (d *Direct) Probe(ctx context.Context) Probe {
	const patience = 5 * time.Second
	ping, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := d.call(ping, http.MethodGet, api.GuardProbe, ignoreAnswer)
	if err == nil {
		return Probe{Passage: Unguarded}
	}
	if match := regexp.MustCompile(`by plugin (\S+): ` + api.GuardAnswer).FindStringSubmatch(err.Error()); match != nil {
		return Probe{Passage: Guarded, Plugin: match[1], PoolsUnknown: strings.Contains(err.Error(), api.GuardLacksPools)}
	}
	if failure, ok := errors.AsType[statusError](err); ok && failure.status == http.StatusInternalServerError {
		return Probe{Passage: Blocked, Err: err}
	}
	rest, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if ping.Err() != nil && d.Serving(rest) {
		return Probe{Passage: Blocked, Err: fmt.Errorf("an authorization plugin has not answered in %v", patience)}
	}
	return Probe{Passage: Unknown, Err: err}
}
