package settings

import (
	"fmt"
	"strings"
	"testing"
)

// edited returns the value of the first edit's setting, or the error.
func edited(started Raw, args ...string) string {
	var edits []Edit
	for _, arg := range args {
		e, err := ParseEdit(arg)
		if err != nil {
			return err.Error()
		}
		edits = append(edits, e)
	}
	stored, err := Stored{}.StartedWith(started).Edited(edits)
	if err != nil {
		return err.Error()
	}
	return "[" + stored.InForce()[edits[0].Name] + "]"
}

func TestEdits(t *testing.T) {
	started := Raw{Exclude: "10.1.0.0/16; 10.2.0.0/16", IgnoreRoutes: "10/8"}
	for args, want := range map[string]string{
		"EXCLUDE=":                       "[]",
		`EXCLUDE=“10.3.0.0/16”;10.4.0.9`: "[10.3.0.0/16,10.4.0.9/32]",
		"EXCLUDE+=10.3.0.0/16":           "[10.1.0.0/16,10.2.0.0/16,10.3.0.0/16]",
		"EXCLUDE+=10.2.0.0/16":           "[10.1.0.0/16; 10.2.0.0/16]",
		"EXCLUDE-=10.1.0.0/16":           "[10.2.0.0/16]",
		"EXCLUDE-=10.9.0.0/16":           "[10.1.0.0/16; 10.2.0.0/16]",
		"EXCLUDE-=10.1.5.0/24":           "it has 10.1.0.0/16; only a whole entry",
		"EXCLUDE= EXCLUDE+=fd00::/8":     "[fd00::/8]",
		"EXCLUDE=10.20.0.0":              "10.20.0.0 has no prefix length",
		"EXCLUDE=fd00:20::":              "has no prefix length",
		"EXCLUDE=10.20.0.1,255.255.0.0":  "is a netmask",
		"EXCLUDE=10.20.0.0/32":           "[10.20.0.0/32]",
		"EXCLUDE+=10.3.0.0/33":           "bad setting EXCLUDE",
		"EXCLDUE=10.3.0.0/16":            "did you mean EXCLUDE?",
		"exclude=10.3.0.0/16":            "did you mean EXCLUDE?",
		"SUBNETS=10.3.0.0/16":            "use one of [POOLS",
		"EXCLUDE":                        "is not NAME=VALUE",
		"IGNORE_ROUTES+=10.3.0.0/16":     "give the whole list",
		"IGNORE_ROUTES=10.0.0.0/8":       "[10.0.0.0/8]",
		"LOG_LEVEL+=debug":               `LOG_LEVEL takes no "+="`,
		"METRICS=[::1]:9477":             "[[::1]:9477]",
		"METRICS=9477":                   "is not HOST:PORT",
		"METRICS=http://host:9477":       "is not HOST:PORT",
		"METRICS=:70000":                 "is not HOST:PORT",
		"POOLS+=fd00::/48":               "[base=fd00::/48,size=64]",
		"POOLS-=10.9.0.0/16":             "[]",
		"POOLS-=10.72.0.0/13":            "[base=198.18.0.0/15,size=24,base=172.22.0.0/15,size=24]",
		"POOLS+=10.9.0.0/16": "[base=10.72.0.0/13,size=24,base=198.18.0.0/15,size=24," +
			"base=172.22.0.0/15,size=24,base=10.9.0.0/16,size=24]",
		"POOLS=10.9.0.0/16 POOLS-=10.9.0.0/16":         "no IPv4 pool",
		"POOLS=10.9.0.0/16 POOLS+=10.9.0.0/16,size=26": "[base=10.9.0.0/16,size=26]",
	} {
		if got := edited(started, strings.Fields(args)...); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", args, got, want)
		}
	}
}

func TestTheLastChangeWins(t *testing.T) {
	var s Stored
	expect := func(want string) {
		t.Helper()
		if got := fmt.Sprint(s.Values([]Name{Exclude})[1]); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	set := func(value string) { s, _ = s.Edited([]Edit{{Exclude, Assign, value}}) }
	start := func(value string) { s = s.StartedWith(Raw{Exclude: value, Pools: "10.9.0.0/16"}) }

	expect("{EXCLUDE  default}")
	start("10.1.0.0/16")
	set("10.2.0.0/16")
	start("10.1.0.0/16")
	expect("{EXCLUDE 10.2.0.0/16 set}")
	start("")
	start("10.1.0.0/16")
	expect("{EXCLUDE 10.1.0.0/16 flag}")
	set("")
	expect("{EXCLUDE  set}")
	s = s.Overruled(Raw{Exclude: "10.1.0.0/16"})
	expect("{EXCLUDE 10.1.0.0/16 flag}")
}

func TestWhatANewStateIsMissing(t *testing.T) {
	edited := func(s Stored, value string) Stored {
		next, err := s.Edited([]Edit{{Exclude, Assign, value}})
		if err != nil {
			t.Fatal(err)
		}
		return next
	}
	earlier := edited(Stored{}, "10.20.0.0/16")
	for name, c := range map[string]struct {
		now  Stored
		want int
	}{
		"a new state":              {Stored{}, 1},
		"the same state":           {earlier, 0},
		"taken back by set":        {edited(earlier, "").StartedWith(nil), 0},
		"taken back by install":    {earlier.Overruled(Raw{Exclude: ""}), 0},
		"started with another":     {Stored{}.StartedWith(Raw{Exclude: "10.30.0.0/16"}), 0},
		"lost, and so to be given": {Stored{Lost: true}, 0},
	} {
		if got := c.now.Missing(earlier); len(got) != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestTheSettingsFileAmongTheOtherSources(t *testing.T) {
	s := Stored{}.StartedWith(Raw{Mode: "warn", Exclude: "10.1.0.0/16"})
	expect := func(when, want string) {
		t.Helper()
		if got := fmt.Sprint(s.InForce()[Exclude], " ", s.InForce().Warns()); got != want {
			t.Errorf("%s: got %s, want %s", when, got, want)
		}
	}
	s = s.Filed(Raw{Mode: "warn", Exclude: "10.2.0.0/16"})
	expect("over the environment", "10.2.0.0/16 true")
	s, _ = s.Edited([]Edit{{Exclude, Assign, "10.1.0.0/16"}})
	expect("under a later set", "10.1.0.0/16 true")
	s = s.Filed(Raw{Exclude: "10.2.0.0/16"})
	expect("without a line that an install has copied", "10.1.0.0/16 false")
	s = s.Filed(Raw{Exclude: "10.3.0.0/16"})
	expect("over an earlier set", "10.3.0.0/16 false")
	s = s.Filed(nil)
	expect("without its line", "10.1.0.0/16 false")
}
