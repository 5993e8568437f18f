package doctor

import (
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
)

// A Change is what has happened to a finding.
type Change string

// The changes.
const (
	Raised  Change = "raised"
	Cleared Change = "cleared"
)

// An Event is a finding that has arisen or cleared.
type Event struct {
	Time   time.Time `json:"time"`
	Change Change    `json:"event"`
	api.Finding
	// Remains holds the notes that have taken the place of a cleared finding.
	Remains []api.Finding `json:"remains,omitempty"`
}

// A subject is what a finding is about. For the installation it is the zero value.
type subject struct {
	network string
	subnet  netip.Prefix
}

// An identity leaves out the message, in which counts and dates change.
type identity struct {
	subject
	code     api.Code
	severity api.Severity
}

func identify(f api.Finding) identity {
	return identity{subject{f.Network, f.Subnet}, f.Code, f.Severity}
}

// missingFrom returns the findings that known lacks.
func missingFrom(known, findings []api.Finding) []api.Finding {
	has := map[identity]bool{}
	for _, f := range known {
		has[identify(f)] = true
	}
	return slices.DeleteFunc(slices.Clone(findings), func(f api.Finding) bool { return has[identify(f)] })
}

// changes returns the events from one audit to the next.
//
// A VPN's route over a network is a warning while it is up, and a note while it is
// remembered. Each switch is one piece of news, so the note gets no event of its own.
func changes(before, after []api.Finding, now time.Time) (events []Event) {
	raised, cleared := missingFrom(before, after), missingFrom(after, before)
	graveRaised, graveCleared := graveSubjects(raised), graveSubjects(cleared)
	remains := map[subject][]api.Finding{}
	raised = slices.DeleteFunc(raised, func(f api.Finding) bool {
		at := identify(f).subject
		if f.Severity == api.Note && graveCleared[at] {
			remains[at] = append(remains[at], f)
			return true
		}
		return false
	})
	for _, f := range cleared {
		if at := identify(f).subject; f.Severity != api.Note || !graveRaised[at] {
			events = append(events, Event{now, Cleared, f, remains[at]})
		}
	}
	for _, f := range raised {
		events = append(events, Event{now, Raised, f, nil})
	}
	return events
}

// graveSubjects returns the subnets that have a finding worse than a note.
func graveSubjects(findings []api.Finding) map[subject]bool {
	grave := map[subject]bool{}
	for _, f := range findings {
		if f.Severity != api.Note && f.Network != "" {
			grave[identify(f).subject] = true
		}
	}
	return grave
}
