package dockerd

import (
	"cmp"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/ipam"
	"safe-ipam/test/lab"
)

func utf16(s string, mark unicode.BOMPolicy) string {
	s, _ = unicode.UTF16(unicode.LittleEndian, mark).NewEncoder().String(s)
	return s
}

func TestMerge(t *testing.T) {
	config := Ranges{netip.MustParsePrefix("10.1.0.1/24"), []cidr.Pool{{Base: netip.MustParsePrefix("10.2.0.0/16"), Size: 24}}}
	const pool, bip = `"default-address-pools":[{"base":"10.2.0.0/16","size":24}`, `"bip":"10.1.0.1/24"`
	const labelled, merged = `{"labels": ["é"]}`, `{"labels":["é"],` + pool + `],` + bip + `}`
	for content, want := range map[string]string{
		" \n":                           `{` + pool + `],` + bip + `}`,
		labelled:                        merged,
		"\ufeff" + labelled:             merged,
		utf16(labelled, unicode.UseBOM): merged,
		`{"bip": "", "z": 1e400, "bip": "x", "default-address-pools": [{"base": "fd00::/48"}, {"base": "10.0.0.0/8"}]}`: `{"bip":"","z":1e400,` + bip + `,` + pool + `,{"base":"fd00::/48"}]}`,

		// dockerd would not start with these.
		utf16("{}", unicode.IgnoreBOM):   "is not valid JSON at line 1",
		"{\"labels\": [\"\xe9\"]}":       "is not valid UTF-8",
		"\ufeff{\"labels\": [\"\xe9\"]}": "is not valid UTF-8",
		"{\n// no\n}":                    "is not valid JSON at line 2",
	} {
		given, err := Read(lab.WriteFile(t, filepath.Join(t.TempDir(), "daemon.json"), content))
		if err != nil {
			lab.Contains(t, err.Error(), "daemon.json "+want)
		} else {
			lab.Equal(t, content, strings.Join(strings.Fields(string(given.Merge(config).JSON())), ""), want)
		}
	}
}

func TestReplaceKeepsLinkModeAndOldText(t *testing.T) {
	dir := t.TempDir()
	link, target := filepath.Join(dir, "daemon.json"), filepath.Join(dir, "real.json")
	given, err := Read(link)
	lab.Equal(t, "absent", errors.Is(err, fs.ErrNotExist), true)
	lab.Must(t, errors.Join(os.WriteFile(target, []byte("old"), 0o600), os.Chmod(target, 0o640), os.Symlink(target, link)))

	backup, err := given.BackUp(nil)
	lab.Must(t, given.withText([]byte("{}")).Save())
	lab.Must(t, err)
	for path, want := range map[string]string{link: "{}", target: "{}", backup: "old"} {
		content, _ := os.ReadFile(path)
		info, err := os.Stat(path)
		lab.Must(t, err)
		lab.Equal(t, path, string(content)+" "+info.Mode().String(), want+" -rw-r-----")
	}
}

// A picker has a block of each size from free on, which is remembered below clear.
type picker struct {
	api.Advisor
	free, clear int
}

func (p picker) Pick(req ipam.PickRequest) (ipam.Verdict, error) {
	req.Size = cmp.Or(req.Size, 24)
	first := netip.AddrFrom4([4]byte{10, byte(1 + len(req.Avoid)), 0, 0})
	return ipam.Verdict{Subnet: netip.PrefixFrom(first, req.Size), Accepted: req.Size >= p.free, Hinted: req.Size < p.clear}, nil
}

func TestSwarmFlags(t *testing.T) {
	for p, want := range map[picker]string{
		{free: 8}:             "10.3.0.0/16",
		{free: 20}:            "10.3.0.0/20",
		{free: 18, clear: 22}: "10.3.0.0/22",
		{free: 18, clear: 32}: "10.3.0.0/18",
	} {
		flags, _, err := SwarmFlags(p)
		lab.Must(t, err)
		lab.Equal(t, "flags", strings.Join(flags, " "), "--default-addr-pool="+want+" --default-addr-pool-mask-length=24")
	}
	_, verdict, _ := SwarmFlags(picker{free: 25})
	lab.Equal(t, "accepted with no room", verdict.Accepted, false)
}
