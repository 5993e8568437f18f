package api

import (
	"net/netip"
	"slices"
)

// A Code names a kind of finding or conflict. Scripts depend on it, so none ever changes.
type Code string

// The codes. docs/commands.md and docs/choosing.md explain them.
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

	OverlayShadowed Code = "overlay-shadowed"
	OverlayEmpty    Code = "overlay-empty"

	NoBlock      Code = "no-block"
	NoAddress    Code = "no-address"
	AddressTaken Code = "address-taken"
	BadRequest   Code = "bad-request"

	PluginOff      Code = "plugin-off"
	PluginMissing  Code = "plugin-missing"
	WrongAlias     Code = "wrong-alias"
	BadSetting     Code = "bad-setting"
	BadState       Code = "bad-state"
	StateLeaked    Code = "state-leaked"
	StateLost      Code = "state-lost"
	AddressDoubled Code = "address-doubled"
	OtherEngine    Code = "other-engine"
	PoolNearlyFull Code = "pool-nearly-full"
	HostHidden     Code = "host-hidden"
	MoveUnfinished Code = "move-unfinished"

	GuardInactive   Code = "guard-inactive"
	BadDaemonConfig Code = "bad-daemon-config"

	ProbeRouting  Code = "probe-routing"
	ProbeLink     Code = "probe-link"
	ProbeFirewall Code = "probe-firewall"
)

// IsCollision reports whether another subnet is the cure for such a finding.
func (c Code) IsCollision() bool {
	return slices.Contains([]Code{GatewaySwallowed, RouteShadowed, ResolverShadowed, ExcludeShadowed, PeerShadowed, HintShadowed, SubnetUnusable}, c)
}

// A Severity says how much a finding matters.
type Severity string

// The severities. A note never fails a command.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
	Note    Severity = "note"
)

// A Finding is one thing that is wrong, and how to mend it.
type Finding struct {
	Code     Code         `json:"code"`
	Severity Severity     `json:"severity"`
	File     string       `json:"file,omitempty"`
	Network  string       `json:"network,omitempty"`
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Message  string       `json:"message"`
	// Fix holds lines of shell, or of a Compose file.
	Fix []string `json:"fix,omitempty"`
	// Unproven says that forged packets could have made the evidence. Only a person acts on it.
	Unproven bool `json:"unproven,omitempty"`
	// Futile says that the collision is likely to follow the network to any subnet.
	Futile bool `json:"-"`
}

// AnyOf reports whether a finding has one of the severities.
func AnyOf(findings []Finding, severities ...Severity) bool {
	return slices.ContainsFunc(findings, func(f Finding) bool { return slices.Contains(severities, f.Severity) })
}
