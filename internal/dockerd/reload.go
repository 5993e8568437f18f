package dockerd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/moby/client/pkg/versions"
)

// A Damage is what a reload would do to a dockerd, besides what is meant. It lasts until a restart.
type Damage string

func (d Damage) Error() string { return "a reload would " + string(d) }

// ReloadDamage says what that is, if anything. It takes root.
func (d Daemon) ReloadDamage(ctx context.Context) Damage {
	return d.reloadDamage(string(d.Version(ctx)))
}

func (c Config) reloadDamage(version string) Damage {
	between := func(first, fixed string) bool {
		return versions.GreaterThanOrEqualTo(version, first) && versions.LessThan(version, fixed)
	}
	// A reload copies the settings in a way that empties each netip value, and such values grew in number
	// from release to release.
	if between("28.0", "29.3") {
		return Damage("break host-gateway for new containers on Docker " + version)
	}
	if between("27.0", "28.0") && c.Has(Pools) {
		return Damage("make Docker " + version + " report address pools that its clients cannot parse")
	}
	// It puts these back to their defaults unless the file has them, which it cannot beside their flags.
	reset := []string{
		Authorizers.Flag(), "feature", "max-concurrent-downloads", "max-concurrent-uploads", "max-download-attempts",
		"network-diagnostic-port", "nri-opts",
	}
	for _, arg := range c.Flags.args {
		if flag, _, _ := strings.Cut(arg, "="); strings.HasPrefix(flag, "--") && slices.Contains(reset, flag[2:]) {
			return Damage("make dockerd drop its flag " + flag)
		}
	}
	return ""
}

// Reload has dockerd read its file again, unless the reload would do a Damage.
// The signal would end a dockerd that is still starting.
func (d Daemon) Reload(ctx context.Context) error {
	process, err := os.FindProcess(d.PID) // This holds on to the process, whatever becomes of its id.
	if err != nil || !d.Running() {
		return errors.Join(err, errors.New("dockerd has stopped; start it, and run this again"))
	}
	defer func() { _ = process.Release() }()
	if damage := d.ReloadDamage(ctx); damage != "" {
		return damage
	}
	if err := process.Signal(syscall.SIGHUP); err != nil {
		return fmt.Errorf("reloading dockerd: %w", err)
	}
	return nil
}
