package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/test/lab"
)

// netboxExport returns n prefixes in no order, of which none touches another. They fill every other /16 of 10.0.0.0/8, and so lie in all pools.
func netboxExport(n int) string {
	var b strings.Builder
	b.WriteString("Prefix,Status,Children,VRF,Utilization,Tenant,Scope,VLAN,Role,Description\n")
	for i := range n {
		j := i * 7919 % (1 << 17)
		fmt.Fprintf(&b, "10.%d.%d.%d/27,Active,0,,12.5,Staff,Site %d,Users (100),Access,Floor %d\n", j>>10*2+1, j>>2&255, j&3<<6, j>>10, i)
	}
	return b.String()
}

// ranges measures what long range files cost.
func (b bench) ranges() {
	h, _ := b.lanHost()
	small := lab.WriteFile(b, filepath.Join(h.Dir, "small.csv"), netboxExport(10_000))
	large := lab.WriteFile(b, filepath.Join(h.Dir, "large.csv"), netboxExport(settings.MaxEntries))
	d := h.StartDocker()
	d.CLI("protect", "--yes", "--restart").Expect(b, 0, "This host is protected.")
	set := func(path string, status int) time.Duration {
		return b.timed(func() error { d.CLI("set", "EXCLUDE_FROM="+path).Expect(b, status); return nil })
	}
	load := func(path string) trial {
		return func() time.Duration { defer set("", 0); return set(path, 0) }
	}
	b.ratio("Loading 100,000 ranges into the driver, over 10,000", 12, 9, load(large), load(small))
	tooMany := lab.WriteFile(b, filepath.Join(h.Dir, "more.csv"), netboxExport(settings.MaxEntries+1))
	b.row("Refusing a file of 100,001", "", set(tooMany, 2).Seconds(), 1, " s")

	set(large, 0)
	pools, _ := dockerd.ReadConfig(dockerd.Flags{}, d.Path(lab.DaemonJSON)).Pools()
	lab.Await(b, "steering", func() bool { return d.SteersAround("10.73.0.0/16") })
	b.row("Steering routes with 100,000, for each block of Docker's pools", fmt.Sprint(len(strings.Fields(d.Steering())), " for ", settings.Blocks(pools)),
		float64(len(strings.Fields(d.Steering())))/float64(settings.Blocks(pools)), 1, "")
	b.createsBeside(d, func(long bool) { set(map[bool]string{true: large}[long], 0) })
	b.following()
}

// createsBeside uses one daemon for both sides, since two differ by nearly as much as the target allows.
func (b bench) createsBeside(d *lab.Docker, load func(long bool)) {
	api := b.engineAPI(d)
	for _, driver := range []string{"safe-ipam", "default"} {
		batch := func(long bool) trial {
			return func() time.Duration {
				load(long)
				time.Sleep(3 * time.Second) // The agent takes its copy, and steers.
				return medians(25, b.create(api, driver))[0]
			}
		}
		b.ratio("`network create --ipam-driver "+driver+"` on a protected host, with 100,000 ranges over none", 1.05, 9, batch(true), batch(false))
	}
}

func (b bench) following() {
	h, _ := b.lanHost()
	h.MakeSiteDir()
	d := h.StartDocker()
	d.Install()
	agent := d.Agent()
	agent.AwaitLog(lab.AgentReady)
	var slowest time.Duration
	for round := range 8 {
		label := fmt.Sprint("Round ", round)
		content := strings.Replace(netboxExport(settings.MaxEntries), "Floor 0\n", label+"\n", 1)
		time.Sleep(time.Duration(round) * time.Second / 4)
		lab.WriteFile(b, d.Path(settings.RangeDir+"/netbox.csv"), content)
		slowest = max(slowest, b.timed(func() error {
			lab.Await(b, "the change", func() bool { return strings.Contains(d.CLI("check", "10.1.0.0/27").Stdout, label) })
			return nil
		}))
	}
	b.row("From a change of that file until the managed driver has it from the agent, at worst", "", slowest.Seconds(), 5, " s")
	time.Sleep(10 * time.Second)
	b.row("The driver with those ranges: memory", "", b.megabytes(d.Managed(lab.PluginName), "VmRSS"), 100, " MB")
}
