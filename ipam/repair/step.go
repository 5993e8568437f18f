package repair

import (
	"net/netip"
	"time"
)

// Grace is how old something must be for a repair to free it.
const Grace = 10 * time.Second

// An Action is what a repair does about one difference.
type Action string

// The actions. Keep changes nothing.
const (
	Free    Action = "free"
	Restore Action = "restore"
	Keep    Action = "keep"
)

// A Step is one difference between the plugin and dockerd.
type Step struct {
	Action  Action       `json:"action"`
	Subnet  netip.Prefix `json:"subnet"`
	Address netip.Addr   `json:"address,omitzero"`
	Reason  string       `json:"reason"`
	// Young marks what is kept only for being under Grace old.
	Young bool `json:"young,omitempty"`
	// Doubled marks an address that is kept because it is in use twice.
	Doubled bool `json:"doubled,omitempty"`
	// Lost marks an overlay whose record only Swarm can restore.
	Lost bool `json:"lost,omitempty"`
	// Suspended marks an overlay in which no address is chosen until Swarm has replayed the addresses of its nodes.
	Suspended bool `json:"suspended,omitempty"`
}

// Changes reports whether the step alters the state.
func (s Step) Changes() bool {
	return s.Action != Keep
}

// String describes the step in one line.
func (s Step) String() string {
	if s.Address.IsValid() {
		return string(s.Action) + " address " + s.Address.String() + " in " + s.Subnet.String() + ": " + s.Reason
	}
	return string(s.Action) + " pool " + s.Subnet.String() + ": " + s.Reason
}

// KeepYoung returns the step that keeps something for a reason that time alone removes.
func KeepYoung(subnet netip.Prefix, addr netip.Addr, reason string) Step {
	return Step{Action: Keep, Subnet: subnet, Address: addr, Reason: reason + "; repair again later", Young: true}
}

// KeepYoungGrant is KeepYoung for a subnet that was in use a moment ago.
func KeepYoungGrant(subnet netip.Prefix) Step {
	return KeepYoung(subnet, netip.Addr{}, "it was in use under 10 s ago")
}
