package reach

import (
	"fmt"
	"strings"
	"testing"

	"safe-ipam/test/lab"
)

// None of these is a name, so no name server is asked.
func TestTargetsAsPeoplePasteThem(t *testing.T) {
	for arg, want := range map[string]string{
		" 10.20.0.5\r":              "[10.20.0.5]",
		"10.20.0.5:5432":            "[10.20.0.5]",
		"root@10.20.0.5":            "[10.20.0.5]",
		"https://[fd00::5]:8443/ui": "[fd00::5]",
		"::ffff:10.20.0.5":          "[10.20.0.5]",
		"fe80::1%eth0":              "[fe80::1]",
		"10.20.3.4/16":              "[10.20.0.0/16]",
		"10.20.0.0-10.20.2.255":     "[10.20.0.0/23 10.20.2.0/24]",
		"10.20.5":                   "neither an address",
		"10.20.0.300":               "neither an address",
		"10.20.0.0/33":              "neither an address",
		"":                          "neither an address",
		"a b\x1b":                   "neither an address",
		"0.0.0.0/0":                 "a range of a /8 at most",
	} {
		targets, err := ParseTargets(t.Context(), []string{arg, arg})
		got := fmt.Sprint(targets)
		if err != nil {
			got = err.Error()
		}
		lab.Contains(t, arg+": "+got, want)
	}

	var many []string
	for i := range maxTargets + 1 {
		many = append(many, fmt.Sprintf("10.0.%d.%d", i/256, i%256))
	}
	_, err := ParseTargets(t.Context(), many)
	lab.Equal(t, "too many", strings.Contains(fmt.Sprint(err), "limit of 256"), true)
}
