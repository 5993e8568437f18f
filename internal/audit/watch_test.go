package audit

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// findings reads "NETWORK:SEVERITY:CODE ...".
func findings(list string) (all []api.Finding) {
	for i, field := range strings.Fields(list) {
		parts := strings.Split(field, ":")
		all = append(all, api.Finding{
			Network: parts[0], Severity: api.Severity(parts[1]), Code: codes.Code(parts[2]), Message: fmt.Sprint(list, i),
		})
	}
	return all
}

func TestEachPieceOfNewsIsOneEvent(t *testing.T) {
	for _, c := range []struct{ before, after, want string }{
		{"a:warning:route", "b:note:hint a:warning:route", "raised b hint 0"},
		{"a:warning:route", "a:note:hint", "cleared a route 1"},
		{"a:note:hint", "a:warning:route", "raised a route 0"},
		{"a:note:hint", "", "cleared a hint 0"},
		{"a:warning:route", "b:note:hint", "cleared a route 0, raised b hint 0"},
		{"a:warning:route", "a:error:gateway", "cleared a route 0, raised a gateway 0"},
		{":error:off", ":note:hidden", "cleared  off 0, raised  hidden 0"},
	} {
		var got []string
		for _, e := range changes(findings(c.before), findings(c.after), time.Now()) {
			got = append(got, fmt.Sprintf("%s %s %s %d", e.Change, e.Network, e.Code, len(e.Remains)))
		}
		lab.Equal(t, c.before+" to "+c.after, strings.Join(got, ", "), c.want)
	}
}

func TestANewFindingTakesTwoAudits(t *testing.T) {
	w := NewWatcher(nil, nil)
	w.open = findings("old:error:x")
	audits := []Report{
		{
			Findings: findings("both:error:x first:error:x remade:error:x"),
			Seen:     docker.Networks{{ID: "1", Name: "both"}, {ID: "2", Name: "remade"}},
		},
		{
			Findings: findings("old:error:x both:error:x second:error:x remade:error:x"),
			Seen:     docker.Networks{{ID: "1", Name: "both"}, {ID: "3", Name: "remade"}},
		},
	}
	report, err := w.confirmed(t.Context(), func(context.Context) (r Report, _ error) {
		r, audits = audits[0], audits[1:]
		return r, nil
	})
	lab.Must(t, err)
	var got []string
	for _, f := range report.Findings {
		got = append(got, f.Network)
	}
	lab.Equal(t, "believed", fmt.Sprint(got), "[old both]")
}
