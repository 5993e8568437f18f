package dockerd

import (
	"encoding/json"
	"flag"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"safe-ipam/internal/cidr"
	"safe-ipam/test/lab"
)

func someRanges() Ranges {
	return Ranges{netip.MustParsePrefix("10.1.0.1/24"), []cidr.Pool{{Base: netip.MustParsePrefix("10.2.0.0/16"), Size: 24}}}
}

func TestNewKeysFollowTheOwnersLayout(t *testing.T) {
	for before, want := range map[string]string{
		`{"debug":true}`:     `{"debug":true,"default-address-pools":[{"base":"10.2.0.0/16","size":24}],"bip":"10.1.0.1/24"}`,
		`{ "debug": true } `: `{ "debug": true, "default-address-pools": [{"base": "10.2.0.0/16", "size": 24}], "bip": "10.1.0.1/24" } `,

		"{\r\n\t\"bip\" :   \"\",\r\n\r\n\t\"dns\": [ \"::1\" ]\r\n}": "{\r\n\t\"bip\" :   \"10.1.0.1/24\",\r\n\r\n" +
			"\t\"dns\": [ \"::1\" ],\r\n" +
			"\t\"default-address-pools\": [\r\n\t\t{\r\n\t\t\t\"base\": \"10.2.0.0/16\",\r\n\t\t\t\"size\": 24\r\n\t\t}\r\n\t]\r\n}",

		"{\n    \"default-address-pools\": [\n      { \"size\":64, \"base\":\"fd00::/48\" }\n    ]\n}\n": "{\n    \"default-address-pools\": [\n" +
			"      {\"base\": \"10.2.0.0/16\", \"size\": 24},\n      { \"size\":64, \"base\":\"fd00::/48\" }\n    ],\n" +
			"    \"bip\": \"10.1.0.1/24\"\n}\n",
	} {
		f, err := Parse("daemon.json", []byte(before))
		lab.Must(t, err)
		lab.Equal(t, before, string(f.Merge(someRanges()).Bytes()), want)
	}
}

// anyLayout returns a daemon.json that sets something, with any white space between its tokens.
func anyLayout(t *rapid.T) string {
	members := rapid.SliceOfN(rapid.SampledFrom([]string{
		`"debug" : true`, `"bip" : "172.17.0.1/16"`, `"labels" : [ "é" , "\u00e9" ]`, `"log-opts" : { }`, `"default-address-pools" : [ ]`,
		`"default-address-pools" : [ { "base" : "10.9.0.0/16" , "size" : 24 } , { "base" : "fd00::/48" , "size" : 64 } ]`,
	}), 1, 4).Draw(t, "members")
	var layout strings.Builder
	for token := range strings.SplitSeq(" { "+strings.Join(members, " , ")+" }", " ") {
		layout.WriteString(token + rapid.SampledFrom([]string{"", " ", "\n  ", "\r\n\t", "\n\n"}).Draw(t, "space"))
	}
	return layout.String()
}

func TestUndoingGivesTheSameBytes(t *testing.T) {
	lab.Must(t, flag.Set("rapid.seed", "1"))
	lab.Must(t, flag.Set("rapid.checks", "1000"))
	rapid.Check(t, func(t *rapid.T) {
		layout := anyLayout(t)
		saved := rapid.SampledFrom([]string{layout, "\ufeff" + layout, utf16(layout, unicode.UseBOM)}).Draw(t, "saved")
		before, err := Parse("daemon.json", []byte(saved))
		if err != nil {
			t.Fatal(err)
		}
		after, err := Parse("daemon.json", before.Merge(someRanges()).WithList(string(Authorizers), []string{"guard"}).Bytes())
		if err != nil || after.Text(string(BIP)) != "10.1.0.1/24" {
			t.Fatalf("%q does not get its bip: %v", saved, err)
		}

		var edits []Edit
		stored, _ := json.MarshalIndent(before.EditsTo(after), "", "  ")
		_ = json.Unmarshal(stored, &edits)
		if undone := after.Undone(edits).Bytes(); string(undone) != saved {
			t.Fatalf("%q becomes %q", saved, undone)
		}
	})
}
