// Package finding has the table of all that doctor and check can find, and reports each cause once.
package finding

import (
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/codes"
)

// A Kind is a row of the table. A code has several if its cases differ in what they mean to the reader.
type Kind struct {
	code     codes.Code
	severity api.Severity
	impact   api.Impact
	// text is a format for the evidence.
	text string
	// followsFrom holds the codes that, if found for the same subnet or the same host, are its cause.
	followsFrom []codes.Code
}

// With returns a finding of this kind, with the evidence in its text.
func (k Kind) With(evidence ...any) api.Finding {
	return api.Finding{
		Code:        k.code,
		Severity:    k.severity,
		Impact:      k.impact,
		Message:     fmt.Sprintf(k.text, evidence...),
		FollowsFrom: k.followsFrom,
	}
}

// A subject is what a finding is about. For the host and the installation it is the zero value.
type subject struct {
	network string
	subnet  netip.Prefix
}

// Fold makes each finding that follows from another a consequence of that one, and puts the gravest first.
// A cause is as grave as the worst of its consequences.
func Fold(findings []api.Finding) []api.Finding {
	findings = slices.Clone(findings)
	bySubject := map[subject][]*api.Finding{}
	for i, f := range findings {
		at := subject{f.Network, f.Subnet}
		bySubject[at] = append(bySubject[at], &findings[i])
	}

	folded := make([]bool, len(findings))
	for i, f := range findings {
		peers := bySubject[subject{f.Network, f.Subnet}]
		if root := rootCause(&findings[i], peers); root != &findings[i] {
			root.Consequences = append(slices.Clip(root.Consequences), api.Consequence{Code: f.Code, Message: f.Message})
			root.Severity = slices.MinFunc([]api.Severity{root.Severity, f.Severity}, compareSeverities)
			root.Impact = slices.MinFunc([]api.Impact{root.Impact, f.Impact}, compareImpacts)
			folded[i] = true
		}
	}

	causes := []api.Finding{}
	for i, f := range findings {
		if !folded[i] {
			causes = append(causes, f)
		}
	}
	slices.SortStableFunc(causes, func(f, g api.Finding) int { return compareSeverities(f.Severity, g.Severity) })
	return causes
}

// rootCause returns the peer from which f follows in the end, or else f. A note and a guess explain nothing.
func rootCause(f *api.Finding, peers []*api.Finding) *api.Finding {
	for _, peer := range peers {
		if slices.Contains(f.FollowsFrom, peer.Code) && peer.Severity != api.Note && !peer.Unproven {
			return rootCause(peer, peers)
		}
	}
	return f
}

func compareSeverities(a, b api.Severity) int {
	gravestFirst := []api.Severity{api.Error, api.Warning, api.Note}
	return slices.Index(gravestFirst, a) - slices.Index(gravestFirst, b)
}
