package codes

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
)

// A Refusal is an error with a code. Its JSON is the same as an error in Docker's plugin protocol.
type Refusal struct {
	Code    Code   `json:",omitempty"`
	Message string `json:"Err"`
	// Wanted holds the addresses of which one had to be free, if their use is the cause.
	Wanted netip.Prefix `json:",omitzero"`
}

// Refuse returns a Refusal.
func Refuse(code Code, format string, args ...any) Refusal {
	return Refusal{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (r Refusal) Error() string { return r.Message }

// Of returns the code of the Refusal in err, if there is one.
func Of(err error) Code {
	refusal, _ := errors.AsType[Refusal](err)
	return refusal.Code
}

// Tagged returns the message with the rest of the refusal at its end. dockerd passes on
// nothing but a plugin's message, so this is how a code reaches the agent by way of it.
func (r Refusal) Tagged() string {
	if r.Wanted.IsValid() {
		return fmt.Sprintf("%s [safe-ipam:%s %s]", r.Message, r.Code, r.Wanted)
	}
	return fmt.Sprintf("%s [safe-ipam:%s]", r.Message, r.Code)
}

// tag finds the last one, since a range's label may look like one too.
var tag = regexp.MustCompile(`(?s)^.*\[safe-ipam:([a-z-]+) ?(\S*)\]`)

// ParseTag finds the refusal in a message of dockerd's. It has no code if there is none.
func ParseTag(message string) Refusal {
	match := tag.FindStringSubmatch(message)
	if match == nil {
		return Refusal{}
	}
	wanted, _ := netip.ParsePrefix(match[2])
	return Refusal{Code: Code(match[1]), Wanted: wanted}
}

// Exhausted returns the refusal for a range in which no address is free.
func Exhausted(within netip.Prefix, advice string) error {
	return Refusal{Code: NoAddress, Message: fmt.Sprintf("no address is free in %s; %s", within, advice), Wanted: within}
}

// RepairAdvice ends the messages that lost state or a lost release can cause.
const RepairAdvice = "run 'safe-ipam repair'"
