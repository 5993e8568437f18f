package finding

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"net/netip"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"safe-ipam/internal/api"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

func at(network string, f api.Finding) api.Finding {
	f.Network, f.Subnet = network, netip.MustParsePrefix("172.18.0.0/16")
	return f
}

func TestEachCauseIsReportedOnce(t *testing.T) {
	var (
		route    = InsideRoute.With("", "")
		captured = CapturedByOverlap.With(0, "")
		gateway  = GatewaysLANOverlaps.With("", "")
		resolver = HidesResolver.With("", "", "")
	)
	unproven := Excluded.With("", "")
	unproven.Unproven = true
	for name, c := range map[string]struct {
		findings []api.Finding
		want     string
	}{
		"a cause is as grave as what follows": {
			[]api.Finding{at("a", captured), at("a", route)}, "error route-shadowed cut off [policy-capture];",
		},
		"a chain ends at its root": {
			[]api.Finding{at("a", resolver), at("a", route), at("a", gateway)},
			"warning gateway-swallowed collides [resolver-shadowed route-shadowed];",
		},
		"another network's is no cause": {
			[]api.Finding{at("a", route), at("b", captured)},
			"error policy-capture cut off []; warning route-shadowed collides [];",
		},
		"another capture stands alone": {
			[]api.Finding{at("a", route), at("a", Captured.With(0, ""))},
			"error policy-capture cut off []; warning route-shadowed collides [];",
		},
		"a note is no cause": {
			[]api.Finding{at("a", route.NoteIf(true)), at("a", captured)},
			"error policy-capture cut off []; note route-shadowed collides [];",
		},
		"nor is a guess": {
			[]api.Finding{at("a", unproven), at("a", captured)},
			"error policy-capture cut off []; warning exclude-shadowed collides [];",
		},
		"the installation": {
			[]api.Finding{RecordsLost.With("", ""), BadState.With("")}, "error bad-state driver fails [state-lost];",
		},
	} {
		var got []string
		for _, f := range Fold(Fold(c.findings)) {
			var following []codes.Code
			for _, follows := range f.Consequences {
				following = append(following, follows.Code)
			}
			got = append(got, fmt.Sprintf("%s %s %s %v;", f.Severity, f.Code, f.Impact, following))
		}
		lab.Equal(t, name, strings.Join(got, " "), c.want)
	}
}

func TestClauses(t *testing.T) {
	route := InsideRoute.With("", "")
	findings := []api.Finding{
		at("a", route), at("b", route), at("c", route), at("c", Isolated.With("", "")), at("d", route.NoteIf(true)), PoolsExhausted.With(),
		Unprotected.With(""),
	}
	lab.Equal(t, "clauses", strings.Join(Clauses(findings), "; "), "Docker can make no network; network c is isolated; 2 networks collide")
}

// go vet cannot match a call with a text that is in the table.
func TestEachRowGetsItsEvidence(t *testing.T) {
	const textField = 3
	parse := func(path string) *ast.File {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		lab.Must(t, err)
		return file
	}
	verbs := map[string]int{}
	for node := range ast.Preorder(parse("table.go")) {
		if spec, ok := node.(*ast.ValueSpec); ok && ast.IsExported(spec.Names[0].Name) {
			text := types.ExprString(spec.Values[0].(*ast.CompositeLit).Elts[textField])
			verbs[spec.Names[0].Name] = len(regexp.MustCompile(`%[a-z]`).FindAllString(text, -1))
		}
	}

	used := map[string]bool{}
	lab.Must(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if !strings.HasSuffix(path, ".go") {
			return err
		}
		for node := range ast.Preorder(parse(path)) {
			if row, evidence := callOfRow(node); row != "" {
				used[row] = true
				lab.Equal(t, path+": the evidence for "+row, evidence, verbs[row])
			}
		}
		return nil
	}))
	for row := range verbs {
		lab.Equal(t, row+" is used", used[row], true)
	}
}

// callOfRow returns the row and the number of arguments, if a node is finding.ROW.With(...).
func callOfRow(node ast.Node) (row string, evidence int) {
	if call, ok := node.(*ast.CallExpr); ok {
		if method, ok := call.Fun.(*ast.SelectorExpr); ok && method.Sel.Name == "With" {
			if kind, ok := method.X.(*ast.SelectorExpr); ok && fmt.Sprint(kind.X) == "finding" {
				return kind.Sel.Name, len(call.Args)
			}
		}
	}
	return "", 0
}
