// Package wrap is a Docker-in-Docker entrypoint. It runs dockerd with the driver, the agent
// and the guard in place from the first request.
package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/systemd/watchdog"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// AgentFlag tells the agent that wrap has started it.
const AgentFlag = "wrapped"

// Options say what to run.
type Options struct {
	// Command is dockerd, or a program that passes its last arguments on to dockerd.
	Command          []string
	Socket, StateDir string
	Settings         settings.Raw
	Engine           docker.Target
	// Notef says one line to whoever reads the container's log.
	Notef func(format string, args ...any)
}

// Run returns the command's exit status, or an error if it could not be protected.
func Run(opts Options) (status int, _ error) {
	if err := opts.Settings.Check(); err != nil {
		return 0, err
	}
	if _, err := exec.LookPath(opts.Command[0]); err != nil {
		return 0, fmt.Errorf("%w; give dockerd, or the image's own entrypoint, after --", err)
	}
	config := dockerd.ReadConfig(dockerd.ParseFlags(opts.Command[1:]), "")
	flags, socket, err := guardFlags(config)
	if err != nil {
		return 0, err
	}

	children := newSupervisor(opts.Notef)
	defer children.end()
	if err := opts.startHelper(children, opts.Socket, socket, "serve", "--state-dir", opts.StateDir); err != nil {
		return 0, err
	}
	driver := client.New(opts.Socket)
	defer driver.Close()
	snap, err := routes.NewTracker().Interfaces()
	if err != nil {
		return 0, err
	}
	namesDockerRange := func() bool { return references.Find(context.Background(), nil, nil).MayNameDockerRange() }
	pools, err := poolFlags(config, driver, view{snap.Addresses, namesDockerRange}, opts.Notef)
	if err = cmp.Or(err, checkFiles(driver)); err == nil {
		err = opts.startHelper(children, fallback.AgentSocket, socket, "agent", "--"+AgentFlag)
	}
	if err != nil {
		return 0, err
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go watchdog.Watch(ctx, opts.Socket, watchdog.DriverPace, func(health watchdog.Health) {
		if health == watchdog.Killed {
			opts.Notef("'safe-ipam serve' has hung, and is killed")
		}
	})
	unsupervise, err := superviseGuard(opts.Notef)
	if err != nil {
		return 0, err
	}
	defer unsupervise()
	removeConfig, err := serveConfig(config.Flags, opts.Notef)
	if err != nil {
		return 0, err
	}
	defer removeConfig()

	flags = append(flags, pools...)
	opts.Notef("running %s with %s", opts.Command[0], strings.Join(append(slices.Clip(flags), "added"), " "))
	var unguarded atomic.Bool
	status, err = children.run(slices.Concat(opts.Command, flags), func(command *os.Process) {
		if !isGuarded(ctx, opts.Engine.At(socket)) {
			unguarded.Store(true)
			_ = command.Signal(syscall.SIGTERM)
		}
	}, func(sig os.Signal) bool {
		if sig == syscall.SIGHUP && config.Flagged() {
			opts.Notef("SIGHUP is not passed on, since a reload would drop the guard and the other plugins of --%s; "+
				"name those in %s instead", dockerd.Authorizers.Flag(), config.Path)
			return false
		}
		return true
	})
	if unguarded.Load() {
		return 0, fmt.Errorf(
			"%s started dockerd without the added flags, so it was stopped; have it pass its arguments on after its own, as with \"$@\"",
			opts.Command[0])
	}
	return status, err
}

// startHelper runs one of this program's own commands, and waits until it listens.
func (opts Options) startHelper(s *supervisor, listensAt, engineSocket string, args ...string) error {
	listening := func() bool {
		helper, err := client.Dial(listensAt)
		if err == nil {
			helper.Close()
		}
		return err == nil
	}
	if listening() {
		return fmt.Errorf("another safe-ipam is listening on %s; wrap starts its own, so stop that one", listensAt)
	}
	// A CI job's DOCKER_ variables are for its client, and may lead to another dockerd.
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "DOCKER_") })
	for name, value := range opts.Settings {
		env = append(env, name.Variable()+"="+value, string(name)+"=") // The bare name may be another program's.
	}
	return s.startHelper(append(args, "--socket", opts.Socket),
		append(env, "DOCKER_HOST=unix://"+engineSocket, fallback.Variable+"="+fallback.AgentSocket), listening)
}

// checkFiles refuses a bad file that has never been good, since networks made without its ranges would last.
// Any other counts as it last was, and must not keep dockerd from starting.
func checkFiles(driver *client.Client) error {
	record, err := driver.Settings(context.Background(), settings.Files{})
	if err != nil || record.InForce().Warns() {
		return err
	}
	files := record.Files
	if len(files.Settings) > 0 {
		files.SettingsProblem = ""
	}
	files.Ranges = slices.DeleteFunc(files.Ranges, func(f settings.RangeFile) bool { return len(f.Ranges) > 0 })
	return site.Problem(files)
}

// isGuarded waits for dockerd, and reports false only if it answers without the guard.
func isGuarded(ctx context.Context, target docker.Target) bool {
	const pollInterval = 200 * time.Millisecond
	engine := docker.NewClient(target)
	defer engine.Close()
	for ; ctx.Err() == nil; job.Sleep(ctx, pollInterval) {
		if !engine.Serving(ctx) {
			continue
		}
		// The probe leaves an error in the log, so it is made only if dockerd is not seen to have the flags.
		if d, err := dockerd.Find(dockerd.Search{Engine: target}); err == nil && (d.Flags.Wrapped() || d.Flagged() && d.Guard() != "") {
			return true
		}
		if p := docker.ProbeGuard(ctx, target); p.State == docker.Guarded || p.State == docker.Unguarded {
			return p.State == docker.Guarded || fallback.Lapsing() || !fallback.LastLapse().IsZero()
		}
	}
	return true
}

// dockerd does not start with a setting that is both a flag and in its file, so nothing is
// added that either has.

// guardFlags returns the flags that put the guard in force, and the socket at which the agent
// will find dockerd.
func guardFlags(c dockerd.Config) (flags []string, socket string, _ error) {
	switch {
	case c.FileErr != nil:
		return nil, "", c.FileErr
	case !c.Flagged():
		flags = append(flags, "--config-file="+dockerd.WrapConfigFile)
	case c.Guard() == "":
		flags = append(flags, "--"+dockerd.Authorizers.Flag()+"="+docker.HostAgentName)
	}
	if sockets := c.Sockets(); len(sockets) > 0 {
		return flags, sockets[0], nil
	}
	host := "unix://" + docker.DefaultSocket
	if c.File.Has(string(dockerd.Hosts)) {
		return nil, "", fmt.Errorf("the agent needs a Unix socket of Docker's; add %q to %s in %s", host, dockerd.Hosts, c.Path)
	}
	return append(flags, "--host="+host), docker.DefaultSocket, nil
}

// A view is what wrap itself sees of the host.
type view struct {
	addresses []host.Address
	// namesDockerRange reports whether a reference does. It reads the firewall, which few starts need.
	namesDockerRange func() bool
}

// poolFlags returns the flags that give docker0 and the built-in driver safe ranges.
func poolFlags(c dockerd.Config, driver api.Advisor, seen view, notef func(string, ...any)) ([]string, error) {
	status, err := driver.Status()
	if problem := cmp.Or(status.BadSetting, status.BadState); err != nil || problem != "" {
		return nil, cmp.Or(err, errors.New(problem))
	}
	if status.Settings.Mode == settings.Warn {
		notef("MODE is warn, so dockerd keeps its own ranges, and nothing is refused")
		return nil, nil
	}
	for _, value := range c.Values(dockerd.BIP) {
		if bip, malformed := netip.ParsePrefix(value); malformed == nil { // Else dockerd says so itself.
			if err := checkBIP(bip, driver); err != nil {
				return nil, err
			}
		}
	}
	hasBIP := slices.ContainsFunc([]dockerd.Setting{dockerd.BIP, dockerd.Bridge, dockerd.FixedCIDR, dockerd.DefaultGateway}, c.Has)
	if hasBIP && c.Has(dockerd.Pools) {
		return nil, nil
	}
	update, err := dockerd.Choose(dockerd.Host{Advisor: driver, Addresses: seen.addresses, Steered: true, NamesDockerRange: func() bool {
		return c.MentionsDocker0() || seen.namesDockerRange()
	}})
	if err != nil || update.Refusal != "" {
		return nil, cmp.Or(err, errors.New(update.Refusal))
	}
	for _, note := range update.Notes {
		notef("%s", note)
	}
	chosen := update.Ranges
	if hasBIP {
		chosen.BIP = netip.Prefix{}
	}
	if c.Has(dockerd.Pools) {
		chosen.Pools = nil
	}
	return chosen.Flags(), nil
}

// checkBIP judges a subnet that is given for docker0, which no guard gets to see.
func checkBIP(bip netip.Prefix, driver api.Advisor) error {
	verdicts, err := driver.Check([]ipam.Pin{
		{Subnet: bip.Masked().String(), Bridges: []string{host.DefaultBridge}, Fixed: []netip.Addr{bip.Addr()}},
	})
	if err != nil || verdicts[0].Accepted {
		return err
	}
	return fmt.Errorf("bip %s is harmful: subnet %s %s; leave it out, and a safe one is chosen", bip, bip.Masked(),
		cmp.Or(verdicts[0].Cause, verdicts[0].Refusal))
}
