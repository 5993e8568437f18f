package api

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
)

// The codes that only safe-ipam's own parts act on.
const (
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

var tag = regexp.MustCompile(`\[safe-ipam:([a-z-]+) ?(\S*)\]`)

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
