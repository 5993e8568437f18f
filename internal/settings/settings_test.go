package settings

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"safe-ipam/internal/text"
)

const two = "[base=10.1.0.0/16,size=20 base=10.2.0.0/16,size=24]"

func goodPools() map[string]string {
	const defaults = "base=10.72.0.0/13,size=24 base=172.22.0.0/15,size=24 base=198.18.0.0/15,size=24"
	return map[string]string{
		``:                                       "[" + defaults + "]",
		` "" `:                                   "[" + defaults + "]",
		`fd00::/48`:                              "[" + defaults + " base=fd00::/48,size=64]",
		`10.1.0.0/26 10.2.0.9`:                   "[base=10.1.0.0/26,size=26 base=10.2.0.9/32,size=32]",
		`base=10.1.0.0/16,size=20,10.2.0.0/16`:   two,
		"'10.1.0.0/16, size=20;\r\n10.2.0.0/16'": two,
		`“base=10.1.0.0/16,size=20” “10.2.0.0/16”`:                                            two,
		`size=20,base=10.1.0.0/16 size=24,base=10.2.0.0/16`:                                   two,
		`[{"base":"10.1.0.0/16","size":20},{"base":"10.2.0.0/16"}]`:                           two,
		`'[ {"Base": "10.1.0.0/16", "Size": "20"}, {"base": "10.2.0.0/16"} ]'`:                two,
		`"default-address-pools": [{"base":"10.1.0.0/16","size":20},{"base":"10.2.0.0/16"}],`: two,
	}
}

func TestPools(t *testing.T) {
	for value, want := range goodPools() {
		if s := Parse(Raw{Pools: value}); s.Err != nil || fmt.Sprint(s.Pools) != want {
			t.Errorf("%s: got %v, %v; want %s", value, s.Pools, s.Err, want)
		}
	}
}

func TestBadSettingsNameTheFix(t *testing.T) {
	for _, c := range []struct {
		name        Name
		value, want string
	}{
		{Pools, "172.17.0.0/12", "172.17.0.0/12 has host bits set: did you mean 172.16.0.0/12?"},
		{Pools, "base=10.0.0.0/16,size=8", "from 16 to 32"},
		{Pools, "base=10.0.0.0/16,size=256", "from 16 to 32"},
		{Pools, "base=10.0.0.0/16,size=24,size=25", "has no base"},
		{Pools, "bass=10.0.0.0/16", "base=CIDR,size=N"},
		{Pools, `[{base:10.0.0.0/16,size:24}]`, "in single quotes"},
		{Pools, `[{"base":"10.0.0.0/16","sise":20}]`, "sise"},
		{Pools, `[{"base":"10.0.0.0/16"}] [{"base":"10.1.0.0/16"}]`, "text after the array"},
		{Pools, `[{"base":"10.0.0.0/16"}],10.1.0.0/16`, "JSON array"},
		{Exclude, "10.0.0.0/8 192.168/16", "did you mean 192.168.0.0/16?"},
		{Exclude, "10.0.0.1-10.0.0.9", "write it like"},
		{Exclude, "10.0.0.0/255.0.0.0", "from 0 to 32"},
		{IgnoreRoutes, "fe80::1%eth0", "zone"},
		{AllowOverlap, "::ffff:10.0.0.0/104", "write it as 10.0.0.0"},
		{LogLevel, "loud", "use debug, info"},
	} {
		err := Parse(Raw{c.name: c.value}).Err
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), string(c.name)) {
			t.Errorf("%s=%s: got %v, want %s", c.name, c.value, err, c.want)
		}
	}
}

// An upgrade keeps the old values, so a default in config.json could never change.
func TestPluginConfigListsEverySettingEmpty(t *testing.T) {
	type entry struct{ Name, Description, Value string }
	var config struct{ Env []entry }
	b, _ := os.ReadFile("../../config.json")
	if err := json.Unmarshal(b, &config); err != nil {
		t.Fatal(err)
	}
	var want []entry
	for _, name := range Names() {
		want = append(want, entry{Name: string(name), Description: name.Description()})
	}
	if !slices.Equal(config.Env, want) {
		t.Errorf("got %v, want %v", config.Env, want)
	}
}

func FuzzParse(f *testing.F) {
	for value := range goodPools() {
		f.Add(value, "10.0.0.0/8, fd00::1", "debug")
	}
	f.Fuzz(func(t *testing.T, pools, list, level string) {
		s := Parse(Raw{Pools: pools, Exclude: list, LogLevel: level})
		if s.Err != nil {
			if message := s.Err.Error(); text.Plain(message) != message {
				t.Fatalf("not one plain line: %q", message)
			}
			return
		}
		for _, p := range s.Pools {
			if p.Base != p.Base.Masked() || !p.Base.IsValid() || p.Size < p.Base.Bits() || p.Size > p.Base.Addr().BitLen() {
				t.Fatalf("accepted %v", p)
			}
		}
		again := Parse(Raw{Pools: fmt.Sprint(s.Pools), Exclude: fmt.Sprint(s.Exclude)})
		if !slices.Equal(again.Pools, s.Pools) || !slices.Equal(again.Exclude, s.Exclude) {
			t.Fatalf("%v reads back as %v", s, again)
		}
	})
}
