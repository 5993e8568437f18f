package engine_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"safe-ipam/internal/install"
	"safe-ipam/ipam/codes"
	"safe-ipam/test/lab"
)

// A change waits for a restart exactly where a reload by hand does damage.
func TestReloadsDoNoDamage(t *testing.T) {
	t.Parallel()
	const limit = "--max-concurrent-downloads=1"
	for _, flag := range []string{"--debug=false", "--default-address-pool=base=10.200.0.0/16,size=24", limit} {
		t.Run(flag, func(t *testing.T) {
			d, _ := bareDocker(t, flag)
			d.InstallWithAgent()
			reloads := func() string { return d.Docker("events --since 1 --until 0s --filter event=reload") }
			damaged := func() bool {
				return d.TryDocker("run --rm --add-host here:host-gateway", lab.Image, "ping", "-c", "1", "here").Status != 0 ||
					strings.Contains(d.Get("/info", time.Minute).Stdout, "invalid Prefix") ||
					flag == limit && strings.Contains(reloads(), "max-concurrent-downloads=3")
			}

			on := d.CLI("guard", "on", "--unsupervised", "--json")
			lab.Equal(t, "damage by on", damaged(), false)
			if lab.JSON[install.Guard](t, on).Pending == "" {
				on.Expect(t, 0, `"active": true`)
				return
			}
			on.Expect(t, 1, `"active": false`, `"configured": true`)
			lab.Contains(t, d.CLI("doctor").Stdout, "["+string(codes.GuardInactive)+"]", "waits for a restart")
			d.Restart(syscall.SIGTERM)
			d.CLI("guard", "status").Expect(t, 0)
			d.Exec(d.Installer("--binary", variant(d, 1))).Expect(t, 1, "a reload would")

			d.CLI("guard", "off").Expect(t, 1, "waits for a restart of Docker, since a reload would")
			d.CLI("guard", "on", "--unsupervised").Expect(t, 0, "The guard is on") // It has been in force all along.
			d.CLI("guard", "off").Expect(t, 1)
			lab.Equal(t, "the file", daemonJSON(d), "{}")
			lab.Equal(t, "reloads", reloads(), "")
			d.Daemon.Signal(syscall.SIGHUP)
			lab.Await(t, "the damage by a reload", damaged)
			lab.NeverSays(t, d.CLI("doctor").String(), "could not examine")
			d.InstallBoth()
		})
	}
}
