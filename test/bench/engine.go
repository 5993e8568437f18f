package main

import (
	"context"
	"time"

	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"safe-ipam/test/lab"
)

// engine calls the Engine API directly, because the start-up of the docker
// command would hide a difference.
func (b bench) engine() {
	h, _ := b.lanHost()
	d := h.StartDocker()
	d.InstallBoth()
	api := b.engineAPI(d)
	ctx := context.Background()
	on := " on Docker " + d.Docker("version --format {{.Server.Version}}")

	// The floor is a driver that answers dockerd's calls and syncs the subnet once, as any must that outlasts a power cut.
	const ipamType = "docker.ipamdriver/1.0"
	b.enableIdle(d, "idle:v1", ipamType, "ipam")
	b.enableIdle(d, "floor:v1", ipamType, "ipam", "/subnets")
	times := medians(200, b.create(api, "safe-ipam"), b.create(api, "default"), b.create(api, "idle:v1"), b.create(api, "floor:v1"))
	ours, builtIn, idle, floor := times[0], times[1], times[2], times[3]
	b.row("`network create`"+on+", plugin over built-in", ms(ours)+" over "+ms(builtIn), float64(ours)/float64(builtIn), 1.15, "")
	b.row("The same over a plugin that only syncs once", ms(ours)+" over "+ms(floor)+"; without the sync, "+ms(idle),
		float64(ours)/float64(floor), 1.08, "")

	d.Container("web", "")
	connectTo := func(name string) time.Duration {
		took := b.timed(func() error {
			_, err := api.NetworkConnect(ctx, name, client.NetworkConnectOptions{Container: "web"})
			return err
		})
		_, err := api.NetworkDisconnect(ctx, name, client.NetworkDisconnectOptions{Container: "web"})
		lab.Must(b, err)
		return took
	}
	connect := func(driver string) trial {
		d.Docker("network create --ipam-driver", driver, "by-"+driver)
		return func() time.Duration { return connectTo("by-" + driver) }
	}
	b.ratio("`network connect`"+on+", plugin over built-in", 1.05, 300, connect("safe-ipam"), connect("default"))

	// This is what docker compose up does.
	connectFirst := func(driver string) trial {
		return func() time.Duration {
			_, err := api.NetworkCreate(ctx, "net", client.NetworkCreateOptions{IPAM: &network.IPAM{Driver: driver}})
			lab.Must(b, err)
			took := connectTo("net")
			_, err = api.NetworkRemove(ctx, "net", client.NetworkRemoveOptions{})
			lab.Must(b, err)
			return took
		}
	}
	b.ratio("The first connect straight after a create"+on+", likewise", 1.1, 200, connectFirst("safe-ipam"), connectFirst("default"))
}

func (b bench) create(api *client.Client, driver string) trial {
	ctx := context.Background()
	return func() time.Duration {
		took := b.timed(func() error {
			_, err := api.NetworkCreate(ctx, "net", client.NetworkCreateOptions{IPAM: &network.IPAM{Driver: driver}})
			return err
		})
		_, err := api.NetworkRemove(ctx, "net", client.NetworkRemoveOptions{})
		lab.Must(b, err)
		return took
	}
}

func (b bench) engineAPI(d *lab.Docker) *client.Client {
	api, err := client.New(client.WithHost("unix://" + d.Path("/run/docker.sock")))
	lab.Must(b, err)
	b.Cleanup(func() { _ = api.Close() })
	return api
}

// compare has two daemons do the same work.
func (b bench) compare(work string, target float64, rounds int, subject, baseline *lab.Docker, do func(*client.Client) time.Duration) {
	ours, theirs := b.engineAPI(subject), b.engineAPI(baseline)
	b.ratio(work, target, rounds, func() time.Duration { return do(ours) }, func() time.Duration { return do(theirs) })
}

func (b bench) createUnedited(api *client.Client) time.Duration {
	ctx := context.Background()
	took := b.timed(func() error { _, err := api.NetworkCreate(ctx, "net", client.NetworkCreateOptions{}); return err })
	_, err := api.NetworkRemove(ctx, "net", client.NetworkRemoveOptions{})
	lab.Must(b, err)
	return took
}
