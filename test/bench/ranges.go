package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/settings"
	"safe-ipam/test/lab"
)

// netboxExport returns n prefixes in no order, of which none touches another. They lie in
// every other /24 of 10.0.0.0/8, which takes the most steering routes and leaves blocks to give.
func netboxExport(n int) string {
	var b strings.Builder
	b.WriteString("Prefix,Status,Children,VRF,Utilization,Tenant,Scope,VLAN,Role,Description\n")
	for i := range n {
		j := i * 7919 % (1 << 17)
		fmt.Fprintf(&b, "10.%d.%d.%d/27,Active,0,,12.5,Staff,Site %d,Users (100),Access,Floor %d\n", j>>9, j>>2&127*2+1, j&3<<6, j>>9, i)
	}
	return b.String()
}

// ranges measures what long range files cost.
func (b bench) ranges() {
	h, _ := b.lanHost()
	small := lab.WriteFile(b, filepath.Join(h.Dir, "small.csv"), netboxExport(10_000))
	large := lab.WriteFile(b, filepath.Join(h.Dir, "large.csv"), netboxExport(settings.MaxEntries))
	d := h.StartDocker()
	d.CLI("protect", "--yes", "--restart", "--pools", "10.72.0.0/13").Expect(b, 0, "This host is protected.")
	set := func(path string, status int) time.Duration {
		return b.timed(func() error { d.CLI("set", "EXCLUDE_FROM="+path).Expect(b, status); return nil })
	}
	load := func(path string) trial {
		return func() time.Duration { defer set("", 0); return set(path, 0) }
	}
	b.ratio("Loading 100,000 ranges into the driver, over 10,000", 12, 9, load(large), load(small))
	tooMany := lab.WriteFile(b, filepath.Join(h.Dir, "more.csv"), netboxExport(settings.MaxEntries+1))
	b.row("Refusing a file of 100,001", "", set(tooMany, 2).Seconds(), 1, " s")

	use := func(path string) {
		set(path, 0)
		time.Sleep(3 * time.Second) // The agent takes its copy, and steers.
	}
	use(large)
	pools, _ := dockerd.ReadConfig(dockerd.Flags{}, d.Path(lab.DaemonJSON)).Pools()
	routes := len(strings.Fields(d.Steering()))
	blocks := cidr.CountBlocks(pools)
	lab.Equal(b, "it is steered around", d.SteersAround("10.73.255.0/24"), true)
	b.row("Steering routes with 100,000, for each block of Docker's pools", fmt.Sprint(routes, " for ", blocks),
		float64(routes)/float64(blocks), 1, "")

	// One dockerd serves both sides, since two differ by nearly as much as the target allows.
	api := b.engineAPI(d)
	creates := func(driver, path string) trial {
		return func() time.Duration { use(path); return mean(40, b.create(api, driver)) }
	}
	b.ratio("`network create` with the driver, with 100,000 ranges over none", 1.05, 9, creates("safe-ipam", large),
		creates("safe-ipam", ""))
	b.ratio("An unedited `network create`, likewise", 1.05, 9, creates("default", large), creates("default", ""))
	d.SwitchGuard("on")
	b.ratio("The same with the guard on", 1.25, 9, creates("default", large), creates("default", ""))
	b.following()
}

// mean is for creates, whose times on Docker 20.10 come in steps of the kernel's tick.
// Their median would jump by a whole one.
func mean(rounds int, t trial) time.Duration {
	var sum time.Duration
	for range rounds {
		sum += t()
	}
	return sum / time.Duration(rounds)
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
			lab.Await(b, "the change", func() bool { return strings.Contains(d.CLI("check", "10.0.1.0/27").Stdout, label) })
			return nil
		}))
	}
	b.row("From a change of that file until the managed driver has it from the agent, at worst", "", slowest.Seconds(), 5, " s")
	time.Sleep(10 * time.Second)
	b.row("The driver with those ranges: memory", "", b.memory(d.Managed(lab.PluginName)), 85, " MB")
}
