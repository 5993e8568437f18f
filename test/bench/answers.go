package main

import (
	"context"
	"fmt"
	"time"

	"github.com/moby/moby/client"

	"safe-ipam/test/lab"
)

// answers compares the commands that a person waits for with Docker's own list of the networks.
func (b bench) answers() {
	const networks, target, rounds = 300, 3, 41
	h, _ := b.lanHost()
	d := h.StartDocker()
	d.CLI("protect", "--yes", "--restart").Expect(b, 0, "This host is protected.")
	api := b.engineAPI(d)
	for i := range networks {
		name := fmt.Sprint("net", i)
		_, err := api.NetworkCreate(context.Background(), name, client.NetworkCreateOptions{})
		lab.Must(b, err)
		if i%10 == 0 {
			d.Container(name, "--network "+name)
		}
	}
	d.Pings(lab.Beyond)          // With any tracked flow, the kernel's whole table has to be read.
	time.Sleep(10 * time.Second) // The agent's audits of those creates end.

	list := func() time.Duration { return b.timed(func() error { d.Docker("network ls"); return nil }) }
	command := func(status int, args ...string) trial {
		return func() time.Duration { return b.timed(func() error { d.CLI(args...).Expect(b, status); return nil }) }
	}
	hidden := d.Subnet("net10").Addr().Next().Next().Next()
	on := fmt.Sprintf(" with %d networks on Docker %s, over `docker network ls`", networks,
		d.Docker("version --format {{.Server.Version}}"))
	b.ratio("`status`"+on, target, rounds, command(0, "status"), list)
	b.ratio("`doctor ADDRESS`, likewise", target, rounds, command(0, "doctor", lab.Beyond), list)
	b.ratio("The same for an address that is hidden", target, rounds, command(1, "doctor", hidden.String()), list)
}
