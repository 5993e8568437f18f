package engine_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"safe-ipam/internal/settings"
	"safe-ipam/test/lab"
)

const (
	netboxFile = settings.RangeDir + "/netbox.csv"
	netbox     = "Prefix,Status,Description\n10.0.0.0/8,Container,\n10.20.0.0/16,Active,Berlin office\n10.73.0.0/16,Active,Lyon office\n"
	inBerlin   = `10.20.0.0/16 overlaps "Berlin office" (netbox.csv)`
)

func siteDocker(t *testing.T) *lab.Docker {
	parallel(t)
	h := lab.NewHost(t)
	h.MakeSiteDir()
	h.Connect()
	return h.StartDocker()
}

// A managed agent reads no files, so each command loads them.
func TestProtectWithTheSitesFiles(t *testing.T) {
	d := siteDocker(t)
	d.Docker("network create --subnet 10.20.0.0/16 shop")
	lab.WriteFile(t, filepath.Join(d.Dir, "netbox.csv"), netbox)
	preview := typed(d, snippet(t, "docs/fleets.md", "See what a list would do", "sh"))
	lab.Contains(t, preview, "[exclude-shadowed]: network shop: subnet "+inBerlin, "load 2 ranges from",
		"todo     move           network shop")
	lab.Equal(t, "plugins after that", d.Docker("plugin ls -q"), "")

	lab.WriteFile(t, d.Path(netboxFile), "Prefix\n10.20.0.0/61\n")
	d.CLI("protect", "--yes").Expect(t, 2, "netbox.csv: line 2")
	lab.WriteFile(t, d.Path(netboxFile), netbox)
	lab.WriteFile(t, d.Path(settings.File), "EXCLUDE=10.74.0.0/16\n")
	lab.Equal(t, "steps", states(runProtect(d.Host, 0, "--yes", "--restart")), "install:done daemon-config:done restart:done move:done")
	d.Docker("network create next")
	keepsOut(d, "10.20.0.0/16", "10.73.0.0/16", "10.74.0.0/16")
	runProtect(d.Host, 0, "--check")
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.20.0.0/16 bad").Expect(t, 1, inBerlin)
	answers(d, snippet(t, "docs/fleets.md", "Give it your site's ranges", "console"))

	lab.WriteFile(t, d.Path(netboxFile), netbox+"10.30.0.0/16,Active,Oslo\n")
	lab.WriteFile(t, d.Path(settings.File), "# none\n")
	lab.Contains(t, runProtect(d.Host, 1, "--check").Steps[0].Detail, `set EXCLUDE to ""`, "load 3 ranges")
	paste(d, diagnose(d, "files-not-loaded")[0])
	diagnose(d, "")
	d.Network("freed", "--subnet 10.74.0.0/24")

	// The ranges outlast an upgrade and a restart, although their file does not.
	lab.Must(t, os.Remove(d.Path(netboxFile)))
	d.InstallBoth("--binary", variant(d, 1))
	d.TryDocker("network create --ipam-driver safe-ipam --subnet 10.30.0.0/24 bad").Expect(t, 1, "Oslo")
	paste(d, diagnose(d, "bad-range-file")[0])
	diagnose(d, "")
	d.Network("oslo", "--subnet 10.30.0.0/24")
}

func TestAHostAgentGivesTheFilesToAManagedDriver(t *testing.T) {
	d := siteDocker(t)
	d.Install()
	agent := d.Agent("PROTECT_HOST=true")
	agent.AwaitLog(lab.AgentReady)
	d.SwitchGuard("on")
	d.Docker("network create --subnet 10.20.0.0/16 shop")

	// Each of Docker's first blocks has many entries, and gets one route.
	var list strings.Builder
	for i := range 2000 {
		fmt.Fprintf(&list, "172.%d.%d.%d/30,Active,\n", 18+i>>10, i>>2&255, i&3<<6)
	}
	lab.WriteFile(t, d.Path(netboxFile), netbox+list.String())
	lab.Await(t, "steering", func() bool { return d.SteersAround("172.18.0.0/15") })
	lab.Equal(t, "there are few routes", len(strings.Fields(d.Steering())) < 31, true)
	agent.AwaitLog(`overlaps \"Berlin office\" (netbox.csv)`)
	d.Docker("network create next")
	lab.Equal(t, "the next network is excluded", d.Subnet("next").Overlaps(netip.MustParsePrefix("172.18.0.0/15")), false)

	lab.Must(t, os.Remove(d.Path(netboxFile)))
	agent.AwaitLog("code=bad-range-file")
	refused := func(flags string) bool {
		return strings.Contains(d.TryDocker("network create --subnet 10.73.0.0/16 "+flags+" bad").Stderr, `"Lyon office" (netbox.csv)`)
	}
	lab.Equal(t, "the guard refuses", refused(""), true)
	d.Docker("plugin rm --force", lab.PluginName)
	lab.Equal(t, "it does with no driver", refused(""), true)
	d.CLI("check", "10.73.0.0/16").Expect(t, 1, "Lyon office")
	d.Install()
	lab.Await(t, "a new driver to have the ranges", func() bool { status, _ := d.Client().Status(); return len(status.RangeFiles) == 1 })
	lab.Equal(t, "the new driver refuses", refused("--ipam-driver safe-ipam"), true)
}

func TestWrapWithTheSitesFiles(t *testing.T) {
	parallel(t)
	h := lab.NewHost(t)
	h.MakeSiteDir()
	h.Connect()
	scratchVarLib(h)
	script := lab.WriteFile(t, filepath.Join(h.Dir, "entrypoint"), `echo "started with: $*."; exit 42`)
	const bad, pool = "Prefix\n10.20.0.0/61\n", "daemon.json --bip=172.17.0.1/16 --default-address-pool=base=172.19.0.0/16"
	for _, c := range []struct {
		list, flags string
		status      int
		says        string
	}{
		{bad, "", 2, "netbox.csv: line 2"},
		{netbox + "172.18.0.0/16,Active,Oslo\n", "", 42, pool},
		{bad, "", 42, pool},
		{bad, "--mode warn", 42, "daemon.json."},
	} {
		lab.WriteFile(t, h.Path(netboxFile), c.list)
		ended(t, entrypoint(h, "safe-ipam wrap "+c.flags+" -- sh "+script)).Expect(t, c.status, c.says)
	}
}

func TestWarnEndsEachRequestAsABareHostDoes(t *testing.T) {
	d := siteDocker(t)
	other := lab.NewHost(t)
	other.Connect()
	bare := other.StartDocker()
	lab.WriteFile(t, d.Path(netboxFile), netbox+"172.18.0.0/16,Active,Oslo\n")
	lab.WriteFile(t, d.Path(settings.File), "MODE=warn\nAUTO_MOVE=true\nMETRICS=127.0.0.1:9477\n")
	r := runProtect(d.Host, 0, "--yes", "--restart")
	lab.Equal(t, "steps", states(r), "install:done")
	lab.Equal(t, "protected", r.Protected || isProtected(d), false)
	runProtect(d.Host, 0, "--check")
	d.SwitchGuard("on")

	for _, flags := range []string{
		"--subnet 10.20.0.0/16", "--subnet 192.168.1.128/25", "--subnet 127.1.0.0/16", "--subnet 172.17.0.0/24", "--subnet 192.168.0.0/16",
	} {
		for _, driver := range []string{"default", "safe-ipam"} {
			got, want := d.TryDocker("network create --ipam-driver "+driver+" "+flags+
				" net"), bare.TryDocker("network create "+flags+" net")
			lab.Equal(t, fmt.Sprint(driver, " ", flags, ": ", got), got.Status, want.Status)
			d.TryDocker("network rm net")
			bare.TryDocker("network rm net")
		}
	}
	for _, on := range []*lab.Docker{d, bare} {
		on.Docker("network create unedited")
		on.Docker("network create --subnet 192.168.1.0/24 --opt com.docker.network.bridge.name=lab0 lab")
	}
	lab.Equal(t, "an unedited network", d.Subnet("unedited"), bare.Subnet("unedited"))
	for _, line := range []string{
		"would refuse: subnet 10.20.0.0/16",
		"would steer Docker around",
		"by taking the address 192.168.1.1/24 off lab0",
		"would move the network lab",
	} {
		d.Daemon.AwaitLog(line)
	}
	awaitMetrics(d, "127.0.0.1:9477", `safe_ipam_would_refuse_total{code="exclude-shadowed"} 2`,
		`safe_ipam_would_refuse_total{code="gateway-swallowed"} 3`,
		`safe_ipam_refusals_total{code="gateway-swallowed"} 0`, `safe_ipam_would_act_total{action="rescue"} 1`, "safe_ipam_protected 0",
		"safe_ipam_enforcing 0")
	lab.Equal(t, "steering routes", d.Steering(), "")
	lab.Contains(t, d.Run("ip", "addr", "show", "lab0"), "192.168.1.1/24")
	d.CLI("doctor").Expect(t, 1, "This host is not protected, since MODE is warn, and 2 networks collide.", "--mode enforce")

	lab.WriteFile(t, d.Path(settings.File), "# enforcing\n")
	lab.Equal(t, "protected without that line", runProtect(d.Host, 0, "--yes", "--restart").Protected, true)
	keepsOut(d, "192.168.0.0/16", "172.18.0.0/16")
	d.TryDocker("network create --subnet 10.20.0.0/16 bad").Expect(t, 1, inBerlin)
}
