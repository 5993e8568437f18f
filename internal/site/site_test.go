package site_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/test/lab"
)

// halfWrite leaves a file open after its first part, as a slow download does.
func halfWrite(t *testing.T, path, part string) {
	f, err := os.Create(path)
	lab.Must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	_, err = f.WriteString(part)
	lab.Must(t, err)
}

func TestTheLastGoodRangesHold(t *testing.T) {
	const good, both = "10.20.0.0/16 Berlin\n10.30.0.0/16 Lyon\n", "10.20.0.0/16 Berlin|10.30.0.0/16 Lyon"
	write := func(content string) func(*testing.T, string) {
		return func(t *testing.T, path string) { lab.WriteFile(t, path, content) }
	}
	for name, c := range map[string]struct {
		change        func(*testing.T, string)
		want, problem string
	}{
		"bad":                  {write("10.20.0.0/16\nnonsense\n"), both, "line 2"},
		"emptied":              {write(""), both, "is empty"},
		"cut in a line":        {write("10.20.0.0/16 Ber"), both, "half written"},
		"cut in an address":    {write("10.20.0.0/16 Berlin\n10.30.0"), both, "line 2"},
		"still being written":  {func(t *testing.T, path string) { halfWrite(t, path, "10.20.0.0/16 Berlin\n") }, both, "open for writing"},
		"deleted":              {func(t *testing.T, path string) { lab.Must(t, os.Remove(path)) }, both, "does not exist"},
		"its folder deleted":   {func(t *testing.T, path string) { lab.Must(t, os.RemoveAll(filepath.Dir(path))) }, both, "does not exist"},
		"renamed":              {func(t *testing.T, path string) { lab.Must(t, os.Rename(path, path+".txt")) }, both, ""},
		"an editor's backup":   {func(t *testing.T, path string) { lab.WriteFile(t, path+"~", "10.0.0.0/8\n") }, both, ""},
		"shortened on purpose": {write("10.20.0.0/16 Berlin\n"), "10.20.0.0/16 Berlin", ""},
		"shortened in Notepad": {write("10.30.0.0/16 Lyon"), "10.30.0.0/16 Lyon", ""},
	} {
		t.Run(name, func(t *testing.T) {
			path := lab.WriteFile(t, filepath.Join(t.TempDir(), "ranges", "offices"), good)
			values := settings.Raw{settings.ExcludeFrom: filepath.Dir(path)}
			before := site.ReadRanges(values, nil)
			c.change(t, path)
			after := settings.Files{Ranges: site.ReadRanges(values, site.ReadRanges(values, before))}
			lab.Equal(t, "ranges", spell(after.Ranges...), c.want)
			lab.Equal(t, "there is a problem", site.Problem(after) != nil, c.problem != "")
			lab.Contains(t, fmt.Sprint(site.Problem(after)), c.problem)
			lab.Equal(t, "once it is off EXCLUDE_FROM", spell(site.ReadRanges(nil, after.Ranges)...), "")
		})
	}
}

func TestSettingsFile(t *testing.T) {
	last := settings.Raw{settings.Exclude: "10.20.0.0/16,10.30.0.0/16", settings.Mode: "warn"}
	for content, want := range map[string]string{
		"\ufeff# site\r\nexport EXCLUDE = \"10.1.0.0/16\" # Berlin\r\nEXCLUDE+=10.2.0.0/16\r\nMODE=Warn\r\n": "map[EXCLUDE:10.1.0.0/16,10.2.0.0/16 MODE:warn]",
		"EXCLUDE_FROM=my lists, /srv/a.csv\nPOOLS=10.200.0.0/16\n": "map[EXCLUDE_FROM:/etc/safe-ipam/my lists,/srv/a.csv " +
			"POOLS:base=10.200.0.0/16,size=24]",
		"EXCLUDE=10.20.0.0/16,10.30.0.0/16\nMODE=enforce": "MODE:enforce]",
		"# nothing\n":                       "map[]",
		"":                                  "is empty or gone",
		"MODE=warn\nEXCLUDE=10.20.0.0/16":   "half written",
		"EXCLUDE=10.20.0.0/16,10.30.0.0/16": "no longer has all of MODE",
		"MODE=off\n":                        `line 1: bad setting MODE: "off" is not enforce or warn`,
		"\nEXLUDE=10.1.0.0/16\n":            "line 2: \"EXLUDE\" is not a setting: did you mean EXCLUDE?",
		"EXCLUDE=10.1.0.0/16,\n10.2.0.0/16": "is not NAME=VALUE",
		"PROTECT_HOST=true\n":               "remove this line",
	} {
		values, err := site.ReadSettings(lab.WriteFile(t, filepath.Join(t.TempDir(), "settings.conf"), content), last)
		if lab.Contains(t, fmt.Sprint(values, err), want); err != nil {
			lab.Equal(t, "the values after a failure", fmt.Sprint(values), fmt.Sprint(last))
		}
	}
}
