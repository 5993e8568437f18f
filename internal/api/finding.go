package api

import (
	"net/netip"
	"slices"

	"safe-ipam/ipam/codes"
)

// A Severity says how much a finding matters.
type Severity string

// The severities. A note never fails a command.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
	Note    Severity = "note"
)

// An Impact says in a word what a finding does to a network or to the host.
type Impact string

// The impacts on a network, which status shows as its state, and the impacts on the host.
const (
	Isolated   Impact = "isolated"
	CutOff     Impact = "cut off"
	Collides   Impact = "collides"
	NearlyFull Impact = "nearly full"
	Faulty     Impact = "faulty"

	APIBlocked  Impact = "API blocked"
	NoRoom      Impact = "no room"
	LittleRoom  Impact = "little room"
	DriverFails Impact = "driver fails"
	NoRestart   Impact = "no restart"
	HostFaulty  Impact = "faulty set-up"
)

// A Consequence is a finding that follows from another, and goes when that one does.
type Consequence struct {
	Code    codes.Code `json:"code"`
	Message string     `json:"message"`
}

// A Finding is one thing that is wrong, and how to mend it. Package finding makes them.
type Finding struct {
	Code         codes.Code    `json:"code"`
	Severity     Severity      `json:"severity"`
	File         string        `json:"file,omitempty"`
	Network      string        `json:"network,omitempty"`
	Subnet       netip.Prefix  `json:"subnet,omitzero"`
	Message      string        `json:"message"`
	Impact       Impact        `json:"impact,omitempty"`
	Consequences []Consequence `json:"consequences,omitempty"`
	// FollowsFrom holds the codes of the findings that would be its cause.
	FollowsFrom []codes.Code `json:"-"`
	// Fix holds lines of shell, or of a Compose file.
	Fix []string `json:"fix,omitempty"`
	// SharesFix says that the one command of its report cures it.
	SharesFix bool `json:"-"`
	// Unproven says that forged packets could have made the evidence. Only a person acts on it.
	Unproven bool `json:"unproven,omitempty"`
	// Futile says that the collision is likely to follow the network to any subnet.
	Futile bool `json:"-"`
	// OffTheAir says that none of the network's containers reaches anything outside, so that a move costs them nothing.
	OffTheAir bool `json:"-"`
}

// NoteIf returns the finding as a note if the condition holds, as it does for an overlap that was asked for.
func (f Finding) NoteIf(harmless bool) Finding {
	if harmless {
		f.Severity = Note
	}
	return f
}

// AnyOf reports whether a finding has one of the severities.
func AnyOf(findings []Finding, severities ...Severity) bool {
	return slices.ContainsFunc(findings, func(f Finding) bool { return slices.Contains(severities, f.Severity) })
}

// GuardProbe is the call of the Engine API that the guard always refuses, to show itself.
const GuardProbe = "/_ping?safe-ipam-guard"
