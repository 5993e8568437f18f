package main

import (
	"context"
	"strings"
	"syscall"
	"time"

	"github.com/moby/moby/client"

	"safe-ipam/test/lab"
)

// guard compares two daemons that differ only in their authorization plugin.
func (b bench) guard() {
	start := func() *lab.Docker {
		h, _ := b.lanHost()
		h.IP("route add 172.24.0.0/14 via " + lab.RouterAddr)
		d := h.StartDocker()
		d.InstallBoth()
		d.Container("web", "")
		return d
	}
	guarded, control := start(), start()
	guarded.SwitchGuard("on")
	b.authorizeIdly(control)
	ctx := context.Background()
	on := " on Docker " + guarded.Docker("version --format {{.Server.Version}}")

	b.compare("A ping"+on+", guard over a plugin that does nothing", 1.15, 3000, guarded, control, func(api *client.Client) time.Duration {
		return b.timed(func() error { _, err := api.Ping(ctx, client.PingOptions{}); return err })
	})
	b.compare("`inspect`"+on+", likewise", 1.15, 3000, guarded, control, func(api *client.Client) time.Duration {
		return b.timed(func() error { _, err := api.ContainerInspect(ctx, "web", client.ContainerInspectOptions{}); return err })
	})
	b.compare("A steered `network create`"+on+", likewise", 1.25, 200, guarded, control, b.createUnedited)
	guarded.CLI("metrics").Expect(b, 0, "safe_ipam_guard_steered_total 200", "safe_ipam_guard_unjudged_total 0")
}

// authorizeIdly puts a managed plugin that does nothing in the guard's place.
func (b bench) authorizeIdly(d *lab.Docker) {
	b.enableIdle(d, "idle:v1", "docker.authz/1.0", "authz")
	lab.WriteFile(b, d.Path(lab.DaemonJSON), `{"authorization-plugins": ["idle:v1"]}`)
	d.Daemon.Signal(syscall.SIGHUP)
	lab.Await(b, "the reload", func() bool { return strings.Contains(d.Daemon.Log(), "Reloaded configuration") })
}
