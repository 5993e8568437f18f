package ipam

import (
	"net/netip"

	"safe-ipam/ipam/codes"
)

// A Pin is a subnet to be judged. With no subnet, only its options are.
type Pin struct {
	Subnet  string            `json:"subnet"`
	Range   string            `json:"range,omitempty"`
	Options map[string]string `json:"options,omitempty"`
	// Overlay says that it is for a Swarm's network, and Others holds the subnets of the other overlays.
	Overlay bool           `json:"overlay,omitempty"`
	Others  []netip.Prefix `json:"others,omitempty"`
	// Replaces holds the subnets of the networks that the pin would replace,
	// Bridges their interfaces and Fixed their addresses. They are not in its way.
	Replaces []netip.Prefix `json:"replaces,omitempty"`
	Bridges  []string       `json:"bridges,omitempty"`
	Fixed    []netip.Addr   `json:"fixed,omitzero"`
	// Bridge is the interface that a new network asks for by name, and Gateway the address that it gives it.
	Bridge  string     `json:"bridge,omitempty"`
	Gateway netip.Addr `json:"gateway,omitzero"`
	// Planned holds the addresses that the network's containers will ask for, which are none of the asker's name servers.
	Planned []netip.Addr `json:"-"`
}

// A Verdict is a decision on a subnet.
type Verdict struct {
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Accepted bool         `json:"accepted"`
	Refusal  string       `json:"refusal,omitempty"`
	// Code names the conflict behind the refusal, if there is one.
	Code codes.Code `json:"code,omitempty"`
	// Cause says what the subnet does that is refused, captured, hinted or public, with no advice.
	Cause string `json:"cause,omitempty"`
	// Alternatives is the part of a refusal that says how to keep the subnet, if it can be kept.
	Alternatives string   `json:"alternatives,omitempty"`
	Warnings     []string `json:"warnings,omitempty"`
	// Hinted says that the subnet overlaps something remembered.
	Hinted bool `json:"hinted,omitempty"`
	// Captured says that its traffic would not reach its bridge.
	Captured bool `json:"captured,omitempty"`
	// Public says that it hides addresses which are not the site's to use.
	Public bool `json:"public,omitempty"`
	// Presumed says that it lies where the site probably has LANs. The guess is held against no pin.
	Presumed bool `json:"presumed_lan,omitempty"`
	// Skipped lists the sources that could not be read.
	Skipped []string `json:"skipped,omitempty"`
	// BadFiles says why some of the administrator's files count as they last were, or not at all.
	BadFiles []string `json:"bad_files,omitempty"`
	// Avoid holds, for the guard, the ranges to steer the built-in driver around.
	Avoid []netip.Prefix `json:"avoid,omitempty"`
	// Reserve holds the ranges of Avoid that only keep a pool closed until the others are.
	Reserve []netip.Prefix `json:"reserve,omitempty"`
	// Scarce says that a few creates could use up the blocks that are open, and that more could then be opened.
	Scarce bool `json:"scarce,omitempty"`
	// Steering holds the steering routes that the host had then.
	Steering []netip.Prefix `json:"steering,omitempty"`
}
