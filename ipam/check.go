package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/routes/host"
)

// This file decides as RequestPool does, for those who only ask: nothing is reserved.

// Pick returns the block that the next network would get, and reserves nothing.
func (a *Allocator) Pick(pick api.PickRequest, snap *host.Snapshot) api.Verdict {
	req := Request{v6: pick.IPv6, bits: pick.Size, avoid: pick.Avoid, engineChecks: true}
	if pick.Size < 0 || pick.Size > 128 || pick.Size > 32 && !pick.IPv6 {
		return api.Verdict{Refusal: fmt.Sprintf("/%d is not an %s prefix length", pick.Size, req.family()), Skipped: snap.Skipped}
	}
	if pick.Overlay {
		req = req.AsOverlay()
	}
	if verdict := a.Check(req, snap); verdict.Accepted {
		return verdict
	}
	req.engineChecks = false // The engine does not check a block that is then pinned.
	return a.Check(req, snap)
}

// Check decides on a request of the command line's.
func (a *Allocator) Check(req Request, snap *host.Snapshot) api.Verdict {
	grant, err := a.decider(snap).decide(req)
	verdict := verdictOn(req, grant, err)
	if verdict.Skipped, verdict.BadFiles = snap.Skipped, snap.Settings.Files.Problems(); verdict.Accepted && slices.ContainsFunc(snap.PresumedLAN(), verdict.Subnet.Overlaps) {
		verdict.Presumed, verdict.Cause = true, cmp.Or(verdict.Cause, "overlaps "+host.PresumedLANName)
	}
	return verdict
}

func verdictOn(req Request, grant Grant, err error) api.Verdict {
	if refused, ok := errors.AsType[*refusal](err); ok {
		cause, _ := refused.explain()
		return api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error(), Code: refused.Code, Cause: cause, Alternatives: refused.alternatives()}
	}
	if err != nil {
		return api.Verdict{Subnet: req.pin.Subnet, Refusal: err.Error()}
	}
	verdict := api.Verdict{Subnet: grant.ID.Subnet, Accepted: true, Warnings: grant.Warnings}
	for _, c := range grant.conflicts {
		switch c.Code {
		case api.PolicyCapture:
			verdict.Captured, verdict.Cause = true, cmp.Or(verdict.Cause, fmt.Sprintf("lies under %s, which captures its traffic", c.With))
		case api.HintShadowed:
			verdict.Hinted, verdict.Cause = true, cmp.Or(verdict.Cause, "overlaps "+c.With.String())
		case api.SubnetPublic:
			verdict.Public, verdict.Cause = true, cmp.Or(verdict.Cause, "is not private address space, and hides whoever has those addresses")
		}
	}
	return verdict
}
