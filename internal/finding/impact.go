package finding

import (
	"fmt"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/text"
)

// A wording says an impact in a clause. For a network, one follows its name and several follows their number.
type wording struct {
	impact       api.Impact
	one, several string
}

// wordings has the gravest impact first.
var wordings = []wording{
	{api.APIBlocked, "Docker's API is blocked", ""},
	{api.NoRoom, "Docker can make no network", ""},
	{api.DriverFails, "the driver does not work", ""},
	{api.Isolated, "is isolated", "are isolated"},
	{api.CutOff, "is cut off", "are cut off"},
	{api.Collides, "collides", "collide"},
	{api.NoRestart, "dockerd would not start again", ""},
	{api.LittleRoom, "Docker is down to its last blocks", ""},
	{api.NearlyFull, "is nearly full", "are nearly full"},
	{api.Faulty, "has a problem", "have problems"},
	{api.HostFaulty, "'safe-ipam doctor' finds a problem with the set-up", ""},
}

func compareImpacts(a, b api.Impact) int {
	rank := func(impact api.Impact) int {
		if i := slices.IndexFunc(wordings, func(w wording) bool { return w.impact == impact }); i >= 0 {
			return i
		}
		return len(wordings)
	}
	return rank(a) - rank(b)
}

// WorstImpacts returns the worst impact on each network that has one, by name. Notes have none.
func WorstImpacts(findings []api.Finding) map[string]api.Impact {
	worst := map[string]api.Impact{}
	for _, f := range findings {
		if f.Network != "" && f.Severity != api.Note && compareImpacts(f.Impact, worst[f.Network]) < 0 {
			worst[f.Network] = f.Impact
		}
	}
	return worst
}

// Clauses sums up the errors and warnings, for use inside a sentence. Each network counts once, and the gravest come first.
func Clauses(findings []api.Finding) (clauses []string) {
	networks := map[api.Impact][]string{}
	for name, impact := range WorstImpacts(findings) {
		networks[impact] = append(networks[impact], name)
	}
	for _, w := range wordings {
		names := networks[w.impact]
		isFound := func(f api.Finding) bool { return f.Impact == w.impact && f.Severity != api.Note }
		switch {
		case w.several == "" && slices.ContainsFunc(findings, isFound):
			clauses = append(clauses, w.one)
		case len(names) == 1:
			clauses = append(clauses, fmt.Sprintf("network %s %s", names[0], w.one))
		case len(names) > 1:
			clauses = append(clauses, fmt.Sprintf("%s %s", text.Count(len(names), "network"), w.several))
		}
	}
	return clauses
}
