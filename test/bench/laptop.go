package main

import (
	"fmt"
	"strings"
	"time"

	"safe-ipam/test/lab"
)

// laptop has a protected host, with the default settings, join Wi-Fis that lie inside its network.
func (b bench) laptop() {
	h, wifi := b.lanHost()
	d := h.StartDocker()
	d.CLI("protect", "--yes", "--restart").Expect(b, 0, "This host is protected.")
	on := " on Docker " + d.Docker("version --format {{.Server.Version}}")
	d.Docker("network create app")
	containers := 0
	for _, size := range []int{3, 20} {
		for ; containers < size; containers++ {
			d.Container(fmt.Sprint("c", containers), fmt.Sprintf("--network app --publish %d:80", 8000+containers))
		}
		var hostBack, containersBack time.Duration
		for range 3 {
			subnet := d.Subnet("app")
			lan := strings.TrimSuffix(subnet.Addr().String(), "0")
			wifi.IP("addr flush dev lan", "addr add "+lan+"1/24 dev lan")
			d.IP("addr flush dev eth0", "addr add "+lan+"200/24 dev eth0 metric 600", "route add default via "+lan+"1 dev eth0")
			joined := time.Now()
			lab.Await(b, "the rescue", func() bool { return !strings.Contains(d.Run("ip", "-4", "-o", "addr"), " "+lan+"1/24") })
			lab.Await(b, "the host", func() bool { return d.PingsAfresh(wifi, lab.Beyond) })
			hostBack = max(hostBack, time.Since(joined))
			d.Daemon.AwaitLog("moved from " + subnet.String())
			lab.Await(b, "a container", func() bool { return d.Reaches(fmt.Sprint("c", size-1), lab.Beyond) })
			containersBack = max(containersBack, time.Since(joined))
		}
		b.row(fmt.Sprintf("A laptop%s joins a Wi-Fi inside a network of %d containers: until it is online, at worst", on, size), "",
			hostBack.Seconds(), 2, " s")
		b.row("Until those containers are", "", containersBack.Seconds(), 30, " s")
	}
}
