package kernel_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/internal/audit"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

const offices = "Prefix,Status,Description\n0.0.0.0/0,Container,\n10.20.0.0/16,Active,Berlin office\n10.72.0.0/23,Active,Lab\n"

func siteHost(t *testing.T) *lab.Host {
	t.Parallel()
	h := lab.NewHost(t)
	h.MakeSiteDir()
	h.Connect()
	return h
}

// refusal returns that of a pin, or nothing.
func refusal(t *testing.T, p *lab.Plugin, subnet string) string {
	id, err := p.Pin(subnet)
	if err != nil {
		return err.Error()
	}
	lab.Must(t, p.ReleasePool(id))
	return ""
}

func TestAHostProcessFollowsTheFiles(t *testing.T) {
	h := siteHost(t)
	list, conf := h.Path(settings.RangeDir+"/netbox.csv"), h.Path(settings.File)
	lab.WriteFile(t, list, offices)
	lab.WriteFile(t, conf, "EXCLUDE=10.40.0.0/16\n")
	const berlin = `10.20.0.0/16 overlaps "Berlin office" (netbox.csv)`
	h.CLI("check", "10.20.0.0/16", "10.40.0.0/24").Expect(t, 1, berlin, "EXCLUDE") // with no driver yet
	p := h.Serve()
	lab.Contains(t, refusal(t, p, "10.20.0.0/16"), berlin)
	lab.Contains(t, refusal(t, p, "10.20.5.0/24"), `"Berlin office" (netbox.csv) at 10.20.0.0/16`)
	lab.Equal(t, "pick", h.CLI("pick").Stdout, "10.72.2.0/24\n")

	lab.WriteFile(t, list, offices+"10.30.0.0/16,Active,Lyon\n")
	lab.WriteFile(t, conf, "EXCLUDE=10.50.0.0/16\n")
	lab.Await(t, "the new files", func() bool { return refusal(t, p, "10.30.0.0/24") != "" && refusal(t, p, "10.40.0.0/24") == "" })

	for problem, spoil := range map[string]func(string){
		"half written": func(path string) {
			lab.WriteFile(t, path, map[string]string{list: offices[:70], conf: "EXCLUDE=10.50.0.0/1"}[path])
		},
		"line 1":    func(path string) { lab.WriteFile(t, path, "10.20.0.0/99\n") },
		"not exist": func(path string) { lab.Must(t, os.Remove(path)) },
	} {
		spoil(list)
		spoil(conf)
		lab.Await(t, problem, func() bool {
			found := map[codes.Code]string{}
			for _, f := range lab.JSON[audit.Report](t, h.CLI("doctor", "--json")).Findings {
				found[f.Code] = f.Message
			}
			return strings.Contains(found[codes.BadRangeFile], problem) && found[codes.BadSettingsFile] != ""
		})
		p.Shut()
		p = h.Serve()
		lab.Contains(t, refusal(t, p, "10.30.0.0/24")+refusal(t, p, "10.50.0.0/24"), "Lyon", "EXCLUDE")
		h.CLI("check", "--strict", "10.99.0.0/24").Expect(t, 2, problem)
	}

	_ = os.Remove(list)
	lab.WriteFile(t, conf, "# nothing\n")
	h.CLI("set", "EXCLUDE_FROM-="+settings.RangeDir+"/netbox.csv").Expect(t, 0)
	lab.Equal(t, "what is refused at last", refusal(t, p, "10.30.0.0/24")+refusal(t, p, "10.50.0.0/24"), "")
	lab.Omits(t, h.CLI("doctor").String(), "-file]")
}

func TestAHoleInWhatIsExcluded(t *testing.T) {
	h := siteHost(t)
	lab.WriteFile(t, h.Path(settings.RangeDir+"/site"), "10.200.0.0/16 Docker\n")
	p := h.Serve("EXCLUDE=10.0.0.0/8", "EXCLUDE_EXCEPT=10.200.0.0/16", "POOLS=10.199.0.0/16,10.200.0.0/23,10.201.0.0/16")
	for subnet, works := range map[string]bool{
		"10.200.0.0/16":   true,
		"10.200.255.0/24": true,
		"10.200.0.0/15":   false,
		"10.199.255.0/24": false,
		"10.201.0.0/24":   false,
	} {
		lab.Equal(t, subnet+" works", refusal(t, p, subnet) == "", works)
		lab.Equal(t, subnet+" passes check", h.CLI("check", subnet).Status == 0, works)
	}
	for _, want := range []string{"10.200.0.0/24", "10.200.1.0/24"} {
		id, err := p.Pin("")
		lab.Contains(t, fmt.Sprint(id, err), want)
	}
	lab.Contains(t, refusal(t, p, ""), "no free IPv4 block", "10.0.0.0/8 in EXCLUDE")
}

func TestALabelStaysText(t *testing.T) {
	h := siteHost(t)
	lab.WriteFile(t, h.Path(settings.RangeDir+"/a\x1b[1m\xff\"\n.csv"),
		"Prefix,Name\n10.20.0.0/16,\"\x1b[2J\u202e$(id) %s\nlevel=error \"\"x\"\"\"\n")
	p := h.Serve()
	for _, output := range []string{
		refusal(t, p, "10.20.0.0/16"), p.Log(), h.CLI("check", "10.20.0.0/16").String(), h.CLI("status", "--verbose").String(),
		h.CLI("metrics").Expect(t, 0).String(),
	} {
		lab.Contains(t, output, `x1b[1m`)
		lab.Omits(t, output, "\x1b", "\u202e", "\xff", "\nlevel=error", "%!")
	}
}

func TestFilesThatAreGiven(t *testing.T) {
	h := siteHost(t)
	p := h.Serve()
	var long strings.Builder
	for i := range settings.MaxEntries {
		fmt.Fprintf(&long, "10.%d.%d.%d/26 desk %d\n", i>>10, i>>2&255, i&3<<6, i)
	}
	path := lab.WriteFile(t, filepath.Join(h.Dir, "all desks.txt"), long.String())
	h.CLI("check", "--exclude-from", "all desks.txt", "10.97.0.0/26").Expect(t, 1, `"desk 99328" (all desks.txt)`)
	h.Try("sh", "-c", `echo 10.20.0.0/16 piped | "$0" check --exclude-from /dev/stdin 10.20.0.0/16`, lab.StaticBinary(t)).
		Expect(t, 1, "piped")
	lab.Equal(t, "a refusal after those", refusal(t, p, "10.97.0.0/26"), "")

	h.CLI("set", "EXCLUDE_FROM=missing.csv").Expect(t, 2, "missing.csv does not exist", "nothing was changed")
	lab.WriteFile(t, path, long.String()+"10.250.0.0/24\n")
	h.CLI("set", "EXCLUDE_FROM=all desks.txt").Expect(t, 2, "limit of 100000")
	lab.WriteFile(t, path, offices)
	h.CLI("set", "EXCLUDE_FROM=all desks.txt").Expect(t, 0, path)
	lab.Contains(t, refusal(t, p, "10.20.0.0/24"), "Berlin office")
}

// Under MODE=warn a request fails only for another network's sake.
func TestWarnGivesOutNothingTwice(t *testing.T) {
	h := siteHost(t)
	p := h.Serve("MODE=warn", "POOLS=10.200.0.0/23", "EXCLUDE=10.200.0.0/24", "IGNORE_ROUTES=nonsense")
	lab.Equal(t, "a pin beside a bad setting", refusal(t, p, "10.9.0.0/24"), "")
	h.CLI("set", "IGNORE_ROUTES=").Expect(t, 0)
	for _, want := range []string{"10.200.1.0/24", "10.200.0.0/24", "no free IPv4 block"} {
		id, err := p.Pin("")
		lab.Contains(t, fmt.Sprint(id, err), want)
	}
	lab.Contains(t, refusal(t, p, "10.200.0.0/16"), "given out to another network")
	h.CLI("metrics").Expect(t, 0, `would_refuse_total{code="bad-setting"} 1`, `would_refuse_total{code="no-block"} 1`,
		`refusals_total{code="subnet-taken"} 1`)
}
