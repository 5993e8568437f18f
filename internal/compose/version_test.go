package compose

import (
	"fmt"
	"testing"

	"safe-ipam/test/lab"
)

func TestWhichComposeDropsOptionsOrCannotOverride(t *testing.T) {
	for printed, want := range map[string]string{
		"1.29.2\n":              "false true",
		"v2.0.0\n":              "true true",
		"2.24.3\n":              "true true",
		"2.40.3-desktop.1\n":    "true false",
		"2.24.6+ds1-0ubuntu2\n": "true false",
		"5.5.0\n":               "true false", "5.5.1\n": "false false", "5.10.0\n": "false false", "dev\n": "false false",
	} {
		v := parseVersion(printed)
		lab.Equal(t, printed, fmt.Sprint(v.DropsOptions(), v.LacksOverrideTag()), want)
	}
}
