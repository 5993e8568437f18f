package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/move"
	"safe-ipam/test/lab"
)

func (b bench) move() {
	h, router := b.lanHost()
	d := h.StartDocker()
	d.InstallBoth("--auto-move", "true")
	on := " on Docker " + d.Docker("version --format {{.Server.Version}}")
	d.Docker("network create app")
	for i := range 20 {
		d.Container(fmt.Sprint("c", i), fmt.Sprintf("--network app --network-alias a%d --publish %d:80", i, 8000+i))
	}
	var whole []time.Duration
	offline := medians(9, func() time.Duration {
		start := time.Now()
		result := lab.JSON[struct{ Moves []move.Result }](b, d.CLI("move", "--json", "app").Expect(b, 0))
		whole = append(whole, time.Since(start))
		return time.Duration(result.Moves[0].Offline * float64(time.Second))
	})[0]
	b.row("`move`"+on+": time without network for 20 containers", "the command, at worst: "+ms(slices.Max(whole)),
		offline.Seconds(), 5, " s")

	// Each Wi-Fi has its gateway where a network of three containers has its own.
	d.IP("route del default")
	var worst time.Duration
	for i := range 5 {
		name := fmt.Sprint("wifi", i)
		gateway := fmt.Sprintf("172.%d.0.1", 24+i)
		d.Docker("network create --subnet " + strings.TrimSuffix(gateway, "1") + "0/16 " + name)
		for j := range 3 {
			d.Container(fmt.Sprint(name, "-", j), "--network "+name)
		}
		router.IP("addr add " + gateway + "/24 dev lan")
		d.IP("addr add "+gateway+"0/24 dev eth0", "route replace default via "+gateway+" dev eth0")
		worst = max(worst, b.timed(func() error {
			lab.Await(b, "the gateway", func() bool { return d.PingsAfresh(router, lab.Beyond) })
			return nil
		}))
		d.Daemon.AwaitLog("AUTO_MOVE: moved from " + strings.TrimSuffix(gateway, "1"))
	}
	b.row("`AUTO_MOVE`"+on+": from joining a Wi-Fi until the gateway answers, at worst", "", worst.Seconds(), 15, " s")
}
