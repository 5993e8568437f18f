package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/moby/client"

	"safe-ipam/test/lab"
)

// protectedHost returns a protected host with so many networks, and a container on every tenth.
func (b bench) protectedHost(networks int) *lab.Docker {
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
	return d
}

// command runs safe-ipam, and expects an exit status.
func (b bench) command(d *lab.Docker, status int, args ...string) trial {
	return func() time.Duration { return b.timed(func() error { d.CLI(args...).Expect(b, status); return nil }) }
}

// answers times the commands. Those that a person runs most are compared with Docker's own list of the networks.
func (b bench) answers() {
	const networks, target, rounds = 300, 3, 41
	d := b.protectedHost(networks)
	list := func() time.Duration { return b.timed(func() error { d.Docker("network ls"); return nil }) }
	hidden := d.Subnet("net10").Addr().Next().Next().Next()
	on := fmt.Sprintf(" with %d networks on Docker %s, over `docker network ls`", networks,
		d.Docker("version --format {{.Server.Version}}"))
	b.ratio("`status`"+on, target, rounds, b.command(d, 0, "status"), list)
	b.ratio("`doctor ADDRESS`, likewise", target, rounds, b.command(d, 0, "doctor", lab.Beyond), list)
	b.ratio("The same for an address that is hidden", target, rounds, b.command(d, 1, "doctor", hidden.String()), list)
	b.otherCommands(d, b.protectedHost(3))
}

// otherCommands times the rest of the commands that end by themselves, where they have nothing to change.
func (b bench) otherCommands(large, small *lab.Docker) {
	const rounds, targetMs = 15, 500
	const project = "services: {web: {image: busybox}}\nnetworks: {default: {ipam: {config: [{subnet: 10.99.0.0/24}]}}}\n"
	file := lab.WriteFile(b, filepath.Join(large.Dir, "compose.yaml"), project)
	for _, c := range []struct {
		line   string
		status int
	}{
		{"version", 0}, {"pick", 0}, {"check 10.99.0.0/24", 0}, {"check -f FILE", 0}, {"set LOG_LEVEL=info", 0},
		{"doctor", 0}, {"metrics", 0}, {"daemon-config", 0}, {"guard status", 1}, {"repair --dry-run", 0},
		{"move --dry-run net0", 0}, {"install", 0}, {"protect --check", 0}, {"unprotect --dry-run", 0},
	} {
		args := strings.Fields(strings.Replace(c.line, "FILE", file, 1))
		times := medians(rounds, b.command(large, c.status, args...), b.command(small, c.status, args...))
		b.row("`"+c.line+"` on that host", ms(times[1])+" with 3 networks", times[0].Seconds()*1000, targetMs, " ms")
	}
}
