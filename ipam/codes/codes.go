// Package codes names the kinds of conflict, refusal and finding. Programs go by a code, and never by a message's words.
package codes

import "slices"

// A Code names a kind of finding or conflict. Scripts depend on it, so none ever changes.
type Code string

// The codes. docs/troubleshooting.md, docs/commands.md and docs/settings.md explain them.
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

// Collisions lists the findings for which another subnet is the cure.
func Collisions() []Code {
	return []Code{
		GatewaySwallowed, NetworkIsolated, RouteShadowed, ResolverShadowed, ExcludeShadowed, PeerShadowed, HintShadowed, SubnetUnusable,
	}
}

// IsCollision reports whether the code is one of Collisions.
func (c Code) IsCollision() bool {
	return slices.Contains(Collisions(), c)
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

// Refusals lists the codes that the driver refuses Docker's calls with.
func Refusals() []Code {
	return []Code{
		GatewaySwallowed, RouteShadowed, ResolverShadowed, ExcludeShadowed, PeerShadowed, SubnetUnusable, SubnetTaken,
		NoBlock, NoAddress, AddressTaken, StateLost, BadSetting, BadState, BadRequest,
	}
}
