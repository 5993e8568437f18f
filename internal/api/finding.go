package api

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
)

// A Code names a kind of finding or conflict. Scripts depend on it, so none ever changes.
type Code string

// The codes. docs/troubleshooting.md, docs/commands.md and docs/choosing.md explain them.
const (
	PinRefused     Code = "pin-refused"
	PinsOverlap    Code = "pins-overlap"
	PinRisky       Code = "pin-risky"
	PinInvalid     Code = "pin-invalid"
	Unprotected    Code = "unprotected"
	OptionsDropped Code = "options-dropped"

	GatewaySwallowed Code = "gateway-swallowed"
	RouteShadowed    Code = "route-shadowed"
	ResolverShadowed Code = "resolver-shadowed"
	ExcludeShadowed  Code = "exclude-shadowed"
	PeerShadowed     Code = "peer-shadowed"
	HintShadowed     Code = "hint-shadowed"
	PolicyCapture    Code = "policy-capture"
	SubnetUnusable   Code = "subnet-unusable"
	SubnetTaken      Code = "subnet-taken"
	SubnetPublic     Code = "subnet-public"
	NetworkIsolated  Code = "network-isolated"

	NetworkNearlyFull Code = "network-nearly-full"

	OverlayShadowed Code = "overlay-shadowed"
	OverlayEmpty    Code = "overlay-empty"

	NoBlock      Code = "no-block"
	NoAddress    Code = "no-address"
	AddressTaken Code = "address-taken"
	BadRequest   Code = "bad-request"

	PluginOff            Code = "plugin-off"
	PluginMissing        Code = "plugin-missing"
	WrongAlias           Code = "wrong-alias"
	BadSetting           Code = "bad-setting"
	BadSettingsFile      Code = "bad-settings-file"
	BadRangeFile         Code = "bad-range-file"
	FilesNotLoaded       Code = "files-not-loaded"
	BadState             Code = "bad-state"
	StateLeaked          Code = "state-leaked"
	StateLost            Code = "state-lost"
	AddressDoubled       Code = "address-doubled"
	OtherEngine          Code = "other-engine"
	PoolNearlyFull       Code = "pool-nearly-full"
	EnginePoolsExhausted Code = "engine-pools-exhausted"
	EnginePoolsMissing   Code = "engine-pools-missing"
	LastResortBlock      Code = "last-resort-block"
	StaleReference       Code = "stale-reference"
	HostHidden           Code = "host-hidden"
	MoveUnfinished       Code = "move-unfinished"

	GuardInactive     Code = "guard-inactive"
	GuardLapsed       Code = "guard-lapsed"
	GuardUnsupervised Code = "guard-unsupervised"
	BadDaemonConfig   Code = "bad-daemon-config"

	ProbeRouting  Code = "probe-routing"
	ProbeLink     Code = "probe-link"
	ProbeFirewall Code = "probe-firewall"
)

// CollisionCodes lists the findings for which another subnet is the cure.
func CollisionCodes() []Code {
	return []Code{GatewaySwallowed, NetworkIsolated, RouteShadowed, ResolverShadowed, ExcludeShadowed, PeerShadowed, HintShadowed, SubnetUnusable}
}

// IsCollision reports whether the code is one of those.
func (c Code) IsCollision() bool {
	return slices.Contains(CollisionCodes(), c)
}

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

// The impacts on a network, which status shows as its state, and those on the host.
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
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

// A Finding is one thing that is wrong, and how to mend it. Package finding makes them.
type Finding struct {
	Code         Code          `json:"code"`
	Severity     Severity      `json:"severity"`
	File         string        `json:"file,omitempty"`
	Network      string        `json:"network,omitempty"`
	Subnet       netip.Prefix  `json:"subnet,omitzero"`
	Message      string        `json:"message"`
	Impact       Impact        `json:"impact,omitempty"`
	Consequences []Consequence `json:"consequences,omitempty"`
	// FollowsFrom holds the codes of the findings that would be its cause.
	FollowsFrom []Code `json:"-"`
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

// The codes that only safe-ipam's own parts act on.
const (
	// Declined says that a command has changed nothing, since it must not as things are.
	Declined Code = "declined"
	// Unavailable says that the driver was stopping or had just restarted.
	Unavailable Code = "unavailable"
	// RepairOvertaken says that a repair's token no longer holds.
	RepairOvertaken Code = "repair-overtaken"
	// OwnChallenge and OtherChallenge say whether the plugin issued the token in ChallengeOption.
	OwnChallenge   Code = "own-challenge"
	OtherChallenge Code = "other-challenge"
	// PoolsUnknown says that the guard cannot tell the built-in driver's pools.
	PoolsUnknown Code = "pools-unknown"
)

// GuardProbe is the call of the Engine API that the guard always refuses, to show itself.
const GuardProbe = "/_ping?safe-ipam-guard"

// A Refusal is an error with a code. Its JSON is that of an error in Docker's plugin protocol.
type Refusal struct {
	Code    Code   `json:",omitempty"`
	Message string `json:"Err"`
	// Wanted holds the addresses of which one had to be free, if that is the cause.
	Wanted netip.Prefix `json:",omitzero"`
}

// Refuse returns a Refusal.
func Refuse(code Code, format string, args ...any) Refusal {
	return Refusal{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (r Refusal) Error() string { return r.Message }

// CodeOf returns the code of the Refusal in err, if there is one.
func CodeOf(err error) Code {
	refusal, _ := errors.AsType[Refusal](err)
	return refusal.Code
}

// Tagged returns the message with the rest of the refusal at its end. The engine passes on
// nothing but a plugin's message, so this is how a code reaches the agent by way of it.
func (r Refusal) Tagged() string {
	if r.Wanted.IsValid() {
		return fmt.Sprintf("%s [safe-ipam:%s %s]", r.Message, r.Code, r.Wanted)
	}
	return fmt.Sprintf("%s [safe-ipam:%s]", r.Message, r.Code)
}

// tag finds the last one, since a range's label may look like one too.
var tag = regexp.MustCompile(`(?s)^.*\[safe-ipam:([a-z-]+) ?(\S*)\]`)

// ParseTag finds the refusal in a message of the engine's. It has no code if there is none.
func ParseTag(message string) Refusal {
	match := tag.FindStringSubmatch(message)
	if match == nil {
		return Refusal{}
	}
	wanted, _ := netip.ParsePrefix(match[2])
	return Refusal{Code: Code(match[1]), Wanted: wanted}
}

// RefusalCodes lists the codes that the driver refuses Docker's calls with.
func RefusalCodes() []Code {
	return []Code{
		GatewaySwallowed, RouteShadowed, ResolverShadowed, ExcludeShadowed, PeerShadowed, SubnetUnusable, SubnetTaken,
		NoBlock, NoAddress, AddressTaken, StateLost, BadSetting, BadState, BadRequest,
	}
}
