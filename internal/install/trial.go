package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	managed "github.com/moby/moby/api/types/plugin"
	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/docker"
	"safe-ipam/plugin"
)

// A trial is the new driver, run with no state under a name that no network can use. It shows that
// the build starts on this dockerd before the old one is touched. It then holds dockerd's calls
// for as long as there is no driver, since dockerd itself would give up after 15 s.

// trialFile tells the driver that it is a trial.
const trialFile = "/trial"

// HoldCalls does the holding until ctx ends, if this process is a trial at its first start.
func HoldCalls(ctx context.Context) error {
	alias, err := os.ReadFile(trialFile)
	if err != nil {
		return nil
	}
	former := FormerSocket(string(alias))
	if former == "" {
		return nil
	}
	if err := plugin.HoldForUpgrade(ctx, string(alias), former); err != nil {
		return fmt.Errorf(
			"calls that were made during the upgrade may have failed: %w; 'docker ps --all' shows any container that did not start", err)
	}
	return nil
}

// try leaves a trial running, or none if it fails.
func (in *installer) try(ctx context.Context, s spec, old docker.Plugin) error {
	config, err := s.configWith(nil)
	if err != nil {
		return err
	}
	config.Description = "A trial of a new safe-ipam driver; 'safe-ipam install' removes it"
	config.Interface = managed.Interface{
		Socket: "trial.sock",
		Types:  []managed.CapabilityID{{Prefix: docker.DriverName, Capability: "trial", Version: "1.0"}},
	}
	config.Entrypoint = []string{launcherFile, "serve", "--socket=" + docker.SocketOf("trial")}
	config.PropagatedMount = ""
	files := s.program()
	files[predecessorFile] = []byte(old.ID)
	files[trialFile] = []byte(config.Mounts[0].Destination + "/" + docker.DriverName + ".sock")

	// dockerd may still be creating or enabling the trial of a run that was killed.
	found, err := retry.DoValue(ctx, afterKilledRun(), func(ctx context.Context) (installation, error) {
		found, err := in.find(ctx, s.name)
		if found.trial != nil && !found.trial.Enabled {
			time.Sleep(enableTime)
		}
		if err == nil {
			err = in.docker.Remove(ctx, found.trial)
		}
		if err == nil {
			found, err = in.createDurably(ctx, s.name, trialSuffix, config, files)
		}
		return found, retry.RetryableError(err)
	})
	if err != nil {
		return err
	}
	if err = in.docker.Enable(ctx, *found.trial); err != nil {
		return errors.Join(err, in.docker.Remove(ctx, found.trial))
	}
	return nil
}
