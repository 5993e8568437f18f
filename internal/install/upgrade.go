package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"time"

	managed "github.com/moby/moby/api/types/plugin"
	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin/store"
)

var errTooNew = errors.New("the installed driver's state is too new for this version, so nothing was changed; " +
	"to go back all the same, see 'Roll back' in the operations manual")

// enableTime is left to a dockerd that may still be enabling a plugin for a run that was killed.
// It would botch a second call.
const enableTime = 2 * time.Second

// afterKilledRun returns the pauses between the tries of a step that a killed run may still have under way.
func afterKilledRun() retry.Backoff {
	const (
		retries = 2
		pause   = time.Second
	)
	return retry.WithMaxRetries(retries, retry.NewConstant(pause))
}

// An upgrade brings one plugin in line, by the steps in plugins.go.
type upgrade struct {
	*installer
	spec
	// renew has even the right build made anew.
	renew  bool
	action Action
	// old is the plugin as this run has found it, and kept its contents once they are in the backup.
	old  *docker.Plugin
	kept *contents
}

// converge brings one plugin in line, and notes in the outcome what that took.
// If it fails, a driver that ran before runs again.
func (in *installer) converge(ctx context.Context, s spec, renew bool, outcome *Outcome) error {
	found, err := in.find(ctx, s.name)
	if err != nil {
		return err
	}
	u := &upgrade{installer: in, spec: s, renew: renew, action: outcome.Action, old: found.current}
	serving := s.hasState() && u.old != nil && u.old.Enabled
	if serving && s.plan(found, renew) == Replaced {
		if err := in.checkInherited(ctx, *u.old); err != nil {
			return err
		}
		in.Progress("trying the new driver beside the old one")
		if err := in.try(ctx, s, *u.old); err != nil {
			return fmt.Errorf("the new driver does not start, so the old one goes on unchanged: %w; Docker's log has the reason", err)
		}
	}
	// A failure may be a step of a killed run that was still under way.
	err = retry.Do(ctx, afterKilledRun(), u.attempt)
	switch {
	case err == nil || !s.hasState():
		outcome.Action = u.action
		return err
	case !serving || u.rollBack(ctx) != nil:
		return fmt.Errorf("%w; the settings and the state are safe on Docker, and 'safe-ipam install' goes on from here", err)
	case errors.Is(err, errTooNew):
		return err
	}
	return fmt.Errorf("%w; the old driver runs, with its settings and its state", err)
}

// checkInherited fails if a driver works with a setting for which this build would refuse every new network.
func (in *installer) checkInherited(ctx context.Context, old docker.Plugin) error {
	driver := in.reach(ctx, old)
	if driver == nil {
		return nil
	}
	defer driver.Close()
	status, err := client.Call(ctx, driver, api.SampledMethod, api.None{})
	if err != nil || status.BadSetting != "" {
		return nil // An upgrade can make that no worse.
	}
	values := status.InForce()
	maps.Copy(values, in.Settings)
	if err := values.Check(); err != nil {
		return fmt.Errorf(
			"the old driver goes on unchanged, since this version finds a %w; mend that with 'sudo safe-ipam set', and run this again", err)
	}
	return nil
}

// attempt takes the plugin as far as it can, from wherever it is. Its error says whether another attempt could help.
func (u *upgrade) attempt(ctx context.Context) error {
	found, err := u.findSettled(ctx)
	if err != nil {
		return retry.RetryableError(err)
	}
	action := u.plan(found, u.renew)
	if action == Installed || action == Replaced {
		found, err = u.create(ctx, found)
		if errors.Is(err, errTooNew) {
			return err
		}
		if err != nil {
			return retry.RetryableError(err)
		}
		u.action = action
	}

	if !found.current.Enabled {
		u.Progress("starting " + u.name)
		err = u.docker.Enable(ctx, *found.current)
	}
	driverFails := err != nil && u.hasState()
	mayLackProgram := driverFails && action == Enabled // It was there before, and does not start.
	u.renew = mayLackProgram || errors.Is(err, docker.ErrStuck)
	switch {
	case u.renew:
		return retry.RetryableError(err)
	case driverFails:
		return err // Its backup stays, for a rollback.
	case err != nil:
		_ = u.removeLeftovers(ctx, found) // The agent's failure is the one to report.
		return err
	}
	if u.action == Unchanged {
		u.action = action
	}
	return retry.RetryableError(u.removeLeftovers(ctx, found))
}

// findSettled is find, once dockerd has had the time to finish what a killed run has begun.
func (u *upgrade) findSettled(ctx context.Context) (installation, error) {
	found, err := u.find(ctx, u.name)
	mayBeEnabling := found.backup != nil || found.current != nil && !found.current.Enabled
	if err != nil || !mayBeEnabling {
		return found, err
	}
	time.Sleep(enableTime)
	return u.find(ctx, u.name)
}

// The contents of a plugin are what a new one takes over from it.
type contents struct {
	env   settings.Raw
	state map[string][]byte // the files of its state directory
	// program holds its own, which only a rollback uses.
	program map[string][]byte
}

// rootfs returns the files by their path in a new plugin.
func (c contents) rootfs() map[string][]byte {
	files := map[string][]byte{}
	for name, content := range c.state {
		files[path.Join(InheritedDir, name)] = content
	}
	return files
}

// overrule gives the contents the settings of this run, in place of any from the set command.
func (c *contents) overrule(given settings.Raw) (err error) {
	maps.Copy(c.env, given)
	if len(c.state) == 0 {
		return nil
	}
	c.state, err = store.EditSettings(c.state, func(stored settings.Stored) settings.Stored {
		if next := stored.Overruled(given); len(next.Set) < len(stored.Set) || next.Lost != stored.Lost {
			return next
		}
		return stored // The new environment does the rest.
	})
	if errors.Is(err, store.ErrTooNew) {
		return errTooNew
	}
	return err
}

// read reads a plugin's contents. It calls stop as late as it can.
func (in *installer) read(ctx context.Context, s spec, from docker.Plugin, stop func() error) (contents, error) {
	c := contents{env: maps.Clone(from.Settings), state: map[string][]byte{}, program: map[string][]byte{}}
	if !s.hasState() {
		return c, stop()
	}
	files, err := in.docker.PluginFiles(ctx, from, stop)
	for _, dir := range []string{"rootfs" + InheritedDir, "propagated-mount"} { // The last counts.
		for name, content := range files {
			if path.Dir(name) == dir {
				c.state[path.Base(name)] = content
			}
		}
	}
	for _, name := range []string{programFile, launcherFile} {
		if content, has := files["rootfs"+name]; has {
			c.program[name] = content
		}
	}
	return c, err
}

func keepRunning() error { return nil }

// create makes the new plugin, disabled, and returns the installation as it then is.
func (u *upgrade) create(ctx context.Context, found installation) (_ installation, err error) {
	c := contents{env: settings.Raw{}}
	if found.current != nil {
		u.Progress("making a backup of " + u.name)
		c, err = u.retire(ctx, found)
	} else if found.backup != nil {
		c, err = u.read(ctx, u.spec, *found.backup, keepRunning)
	}
	if err == nil && found.current == nil {
		err = c.overrule(u.Settings)
	}
	var config managed.Config
	if err == nil {
		config, err = u.configWith(c.env)
	}
	if err != nil {
		return found, err
	}
	u.Progress("creating " + u.name)
	return u.add(ctx, config, c, u.program())
}

// add creates the plugin under its real name.
func (u *upgrade) add(ctx context.Context, config managed.Config, c contents, program map[string][]byte) (found installation, _ error) {
	files := c.rootfs()
	maps.Copy(files, program)
	if u.old != nil && u.hasState() {
		files[predecessorFile] = []byte(u.old.ID)
	}
	return u.createDurably(ctx, u.name, "", config, files)
}

// createDurably creates a plugin, or with a suffix its helper, and returns the installation as it then is.
// It removes the plugin again if the plugin cannot be written to the disk, so that no later step relies on it.
func (in *installer) createDurably(
	ctx context.Context, plugin, suffix string, config managed.Config, files map[string][]byte,
) (found installation, _ error) {
	name := helperName(plugin, suffix)
	err := in.docker.CreatePlugin(ctx, name, config, files)
	if err == nil {
		found, err = in.find(ctx, plugin)
	}
	made := map[string]*docker.Plugin{"": found.current, backupSuffix: found.backup, trialSuffix: found.trial}[suffix]
	if err != nil || made == nil {
		return found, cmp.Or(err, fmt.Errorf("plugin %s is gone again, as if someone had removed it meanwhile; run this again", name))
	}
	if err := syncPlugin(in.info.DockerRootDir, *made); err != nil {
		return found, errors.Join(err, in.docker.Remove(ctx, made))
	}
	return found, nil
}

// retire removes a plugin once it has a backup. If it fails, it leaves a driver to the next attempt or the rollback.
func (u *upgrade) retire(ctx context.Context, found installation) (c contents, err error) {
	old, disabled := *found.current, false
	defer func() {
		if err != nil && disabled && !u.hasState() {
			err = errors.Join(err, u.docker.Enable(ctx, old))
		}
	}()
	c, err = u.read(ctx, u.spec, old, func() (err error) {
		if old.Enabled {
			err = u.docker.Disable(ctx, old)
			disabled = err == nil
		}
		return err
	})
	if err != nil {
		return c, err
	}
	kept := contents{maps.Clone(c.env), c.state, c.program} // A run that finishes this one may have other settings.
	if err := c.overrule(u.Settings); err != nil {
		return c, err
	}
	if now, err := u.find(ctx, u.name); err != nil || now.current == nil || now.current.ID != old.ID || now.current.Enabled {
		disabled = disabled && err != nil
		return c, errors.Join(err, fmt.Errorf("plugin %s was changed meanwhile, as by another install; run this again", u.name))
	}
	if err := u.removeBackup(ctx, found); err != nil {
		return c, err
	}
	if _, err := u.createDurably(ctx, u.name, backupSuffix, u.backupConfig(kept.env), kept.rootfs()); err != nil {
		return c, err
	}
	if u.old != nil && old.ID == u.old.ID {
		u.kept = &kept
	}
	return c, u.docker.Remove(ctx, &old)
}
