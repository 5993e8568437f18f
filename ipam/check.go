package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// This file decides as RequestPool does, for the callers who only ask: nothing is reserved.

// A PickRequest asks for a free subnet.
type PickRequest struct {
	Size  int            `json:"size,omitempty"`
	IPv6  bool           `json:"ipv6,omitempty"`
	Avoid []netip.Prefix `json:"avoid,omitempty"`
	// Overlay asks for a subnet from where overlays get theirs.
	Overlay bool `json:"overlay,omitempty"`
}

// Pick returns the block that the next network would get, and reserves nothing.
func (a *Allocator) Pick(pick PickRequest, snap *Snapshot) Verdict {
	req := Request{v6: pick.IPv6, bits: pick.Size, avoid: pick.Avoid, dockerdChecks: true}
	if pick.Size < 0 || pick.Size > 128 || pick.Size > 32 && !pick.IPv6 {
		return Verdict{Refusal: fmt.Sprintf("/%d is not an %s prefix length", pick.Size, req.family()), Skipped: snap.Skipped}
	}
	if pick.Overlay {
		req = req.AsOverlay()
	}
	if verdict := a.Check(req, snap); verdict.Accepted {
		return verdict
	}
	req.dockerdChecks = false // dockerd does not check a block that is then pinned.
	return a.Check(req, snap)
}

// Check decides on a request of the command line's.
func (a *Allocator) Check(req Request, snap *Snapshot) Verdict {
	grant, err := a.decider(snap).decide(req)
	verdict := verdictOn(req, grant, err)
	verdict.Skipped = snap.Skipped
	verdict.BadFiles = snap.Policy.BadFiles
	if verdict.Accepted && slices.ContainsFunc(snap.PresumedLAN(), verdict.Subnet.Overlaps) {
		verdict.Presumed = true
		verdict.Cause = cmp.Or(verdict.Cause, "overlaps "+host.PresumedLANName)
	}
	return verdict
}

func verdictOn(req Request, grant Grant, err error) Verdict {
	if refused, ok := errors.AsType[*refusal](err); ok {
		cause, _ := refused.explain()
		return Verdict{Subnet: req.pin.Subnet, Refusal: err.Error(), Code: refused.Code, Cause: cause, Alternatives: refused.alternatives()}
	}
	if err != nil {
		return Verdict{Subnet: req.pin.Subnet, Refusal: err.Error()}
	}
	verdict := Verdict{Subnet: grant.ID.Subnet, Accepted: true, Warnings: grant.Warnings}
	for _, c := range grant.conflicts {
		switch c.Code {
		case codes.PolicyCapture:
			verdict.Captured = true
			verdict.Cause = cmp.Or(verdict.Cause, fmt.Sprintf("lies under %s, which captures its traffic", c.With))
		case codes.HintShadowed:
			verdict.Hinted = true
			verdict.Cause = cmp.Or(verdict.Cause, "overlaps "+c.With.String())
		case codes.SubnetPublic:
			verdict.Public = true
			verdict.Cause = cmp.Or(verdict.Cause,
				"is not private address space, and hides whoever has those addresses")
		}
	}
	return verdict
}
