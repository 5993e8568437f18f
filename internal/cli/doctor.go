package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/protect"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd"
	"safe-ipam/internal/terminal"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/repair"
)

func (c *cli) doctorCommand() *cobra.Command {
	var probe string
	var watch bool
	cmd := &cobra.Command{
		Use:   "doctor [ADDRESS...]",
		Short: "Say why a machine is out of reach, or audit this host",
		Long: `Given an address, a range or a host name, say where its packets go from this host
and from containers. If a Docker network hides it, exit with 1 and print the cure.
It sends nothing to that address.

Given none, audit every Docker network, whichever driver made it, and the
installation. Each finding has a code and the commands that mend it.

It needs nothing installed, and sees the most as root or with the agent running.
--probe makes a real connection from a network to the host, and says whether
routing or the firewall stops it. That needs root, but no image.`,
		Example: `  safe-ipam doctor 10.20.0.5
  sudo safe-ipam doctor
  safe-ipam doctor --watch
  safe-ipam doctor --exclude-from netbox.csv
  sudo safe-ipam doctor --probe myapp_default`,
		Args: func(_ *cobra.Command, addresses []string) error {
			if len(addresses) > 0 && (watch || probe != "") {
				return errors.New("an address goes with neither --watch nor --probe")
			}
			return nil
		},
		RunE: interruptible(func(cmd *cobra.Command, addresses []string) error {
			if len(addresses) > 0 {
				return c.explainAddresses(cmd.Context(), addresses)
			}
			given, err := c.ownSettings(cmd)
			if err != nil {
				return err
			}
			sources := c.auditSources()
			sources.ComparesFiles = c.target.Elsewhere() == nil
			req := audit.Request{Given: given, Probe: probe}
			if watch {
				c.watch(cmd.Context(), sources, req)
				return nil
			}
			return c.doctor(cmd.Context(), sources, req)
		}),
	}
	cmd.Flags().StringVar(&probe, "probe", "", "connect from this `NETWORK` to the host")
	cmd.Flags().BoolVar(&watch, "watch", false, "print each finding when it arises and when it clears, until interrupted")
	cmd.MarkFlagsMutuallyExclusive("probe", "watch")
	return withSettings(c.withJSON(cmd), settings.Names())
}

func (c *cli) doctor(ctx context.Context, sources audit.Sources, req audit.Request) error {
	collectRarely()
	daemon, elsewhere := c.inform(ctx, &req)
	result, err := c.audit(ctx, sources, req)
	if err != nil {
		return err
	}
	if elsewhere == nil {
		result.AddDaemon(ctx, daemon)
	}
	if elsewhere == nil && !result.Inconclusive {
		result.AddReferences(ctx, c.target, protect.FormerRanges(daemon))
	}
	result.ShareFix(req.Given)
	c.noteEach("could not examine ", result.Skipped...)
	err = report(c, result, result.Healthy(), func() { c.printDiagnosis(result) })
	if err == nil && result.Inconclusive {
		return exit(exitTrouble)
	}
	return err
}

func (c *cli) printDiagnosis(result audit.Report) {
	c.printSummary(result.Protection)
	c.printReport(result.Fix, result.Findings)
	if result.Probe != "" {
		c.printOK(result.Probe)
	}
	if !result.Healthy() || result.Inconclusive {
		return
	}
	verdict := "no problem with " + text.Count(result.Networks, "network")
	if !result.Complete {
		verdict += ", in what could be examined"
	}
	c.printOK(verdict)
	c.stdout.Text("", "This host cannot see what lies behind its router. If a machine is out of reach, ask 'safe-ipam doctor ADDRESS'.")
}

func (c *cli) printOK(what string) {
	c.stdout.Item(terminal.Good.Span("ok:"), what)
}

// isStopped reports whether dockerd is this machine's usual one, and does not run. A call would have systemd start it.
func (c *cli) isStopped() bool {
	return c.target.IsDefault() && (systemd.Booted() || c.target.Socket() == "") && !dockerd.AnyRunning()
}

// auditSources returns the sources of an audit that is made once.
func (c *cli) auditSources() audit.Sources {
	return audit.Sources{Socket: c.socket, Engine: c.target}
}

// inform adds to an audit's request what dockerd's process and files show, if dockerd is this machine's.
func (c *cli) inform(ctx context.Context, req *audit.Request) (_ dockerd.Daemon, elsewhere error) {
	daemon, elsewhere := dockerd.Find(dockerd.Search{Engine: c.target})
	if elsewhere == nil {
		req.Dockerd = protect.Describe(ctx, daemon, daemon.PID == 0 && c.isStopped())
	}
	return daemon, elsewhere
}

// audit has the agent do the work for someone who is not root, and so could not see all.
func (c *cli) audit(ctx context.Context, sources audit.Sources, req audit.Request) (audit.Report, error) {
	if os.Geteuid() != 0 && req.Probe == "" && !req.Stopped && c.hasAgent() {
		agent := client.New(c.agentSocket())
		defer agent.Close()
		if result, err := sources.Ask(ctx, agent, req); err == nil {
			return result, nil
		}
	}
	return sources.Run(ctx, req)
}

// watch is doctor --watch.
func (c *cli) watch(ctx context.Context, sources audit.Sources, req audit.Request) {
	watcher := audit.NewWatcher(c.printEvent, func(err error) { c.notef("the findings may be out of date: %v", err) })
	go c.followPlugin(ctx, watcher.Kick)
	said := map[string]bool{}
	docker.Follower{
		Changed: watcher.Kick,
		Lost:    func(err error) { c.notef("waiting for Docker: %v", err) },
		Session: func(ctx context.Context, engine *docker.Client) {
			sources.Docker = engine
			sources.Leaks = (&reconcile.Reconciler{Plugin: client.New(c.socket), Socket: c.socket, Docker: engine}).DryRun
			watcher.Run(ctx, func(ctx context.Context) (audit.Report, error) { return c.audit(ctx, sources, req) },
				func(result audit.Report) {
					for _, what := range result.Skipped {
						if !said[what] {
							said[what] = true
							c.noteEach("could not examine ", what)
						}
					}
				})
		},
	}.Follow(ctx, c.target)
}

// followPlugin calls changed when the plugin has news that could bear on a finding.
func (c *cli) followPlugin(ctx context.Context, changed func()) {
	const redialAfter = time.Second
	for last := (api.Cursor{}); ctx.Err() == nil; {
		var activity api.Activity
		if driver, err := c.dial(); err == nil {
			activity, _ = driver.NextActivity(ctx, api.ActivityRequest{After: last}) // None is news too.
			driver.Close()
		} else {
			job.Sleep(ctx, redialAfter)
		}
		if activity.Cursor != last {
			changed()
		}
		last = activity.Cursor
	}
}

func (c *cli) printEvent(e audit.Event) {
	if c.json {
		_ = c.jsonEncoder("").Encode(e)
		return
	}
	at := e.Time.Format(time.TimeOnly) + " "
	if e.Change == audit.Raised {
		c.printGroup(at, e.Finding)
		return
	}
	c.printf("%scleared [%s]: %s%s", at, e.Code, place("", e.Network), e.Message)
	for _, note := range e.Remains {
		c.printf("    a note remains [%s]: %s", note.Code, note.Message)
	}
}

func (c *cli) repairCommand() *cobra.Command {
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Bring the plugin's state in line with Docker's records",
		Long: `Free the pools and addresses whose release the plugin missed, and restore those
that it has lost. It is safe while containers are starting. The agent does the
same by itself.

It never frees what is under 10 s old, what is still on a host interface, or
what it cannot match for certain.`,
		Example: `  sudo safe-ipam repair --dry-run
  sudo safe-ipam repair`,
		Args: cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			driver, err := c.dial()
			if err != nil {
				return fmt.Errorf("repair needs the plugin, and %w; enable the plugin, and run this as root or with the agent running", err)
			}
			engine, err := docker.Connect(cmd.Context(), c.target)
			if err != nil {
				return fmt.Errorf("repair needs Docker: %w", err)
			}
			defer engine.Close()

			result, err := (&reconcile.Reconciler{Plugin: driver, Socket: c.socket, Docker: engine}).Repair(cmd.Context(), dryRun)

			if err != nil {
				return err
			}
			return report(c, result, true, func() { c.printSteps(result.Steps, dryRun) })
		}),
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "print the changes and make none")
	return c.withJSON(cmd)
}

func (c *cli) printSteps(steps []repair.Step, dryRun bool) {
	for _, step := range steps {
		if dryRun && step.Changes() {
			c.printf("would %s", step)
		} else {
			c.printf("%s", step)
		}
	}
	if !slices.ContainsFunc(steps, repair.Step.Changes) {
		c.printf("nothing to change")
	}
}

func (c *cli) metricsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "metrics",
		Short: "Print the Prometheus metrics once",
		Long: `Print the Prometheus metrics once: the agent's, or without an agent those of an
audit made now. To have them served, set METRICS=HOST:PORT.`,
		Example: "  safe-ipam metrics",
		Args:    cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			if text, err := client.New(c.agentSocket()).Metrics(cmd.Context()); err == nil {
				_, err = c.stdout.Write(text)
				return err
			}
			if _, err := client.Dial(c.socket); err != nil && c.isExpected(err) {
				c.notef("the plugin cannot be reached: %v", err)
			}
			sources := c.auditSources()
			sources.Sampled = true
			var req audit.Request
			_, _ = c.inform(cmd.Context(), &req)
			result, err := sources.Run(cmd.Context(), req)
			if err != nil {
				return err
			}
			c.noteEach("could not examine ", result.Skipped...)
			return metrics.Source{
				Version: c.build.Version,
				Commit:  c.build.Commit,
				Driver:  client.New(c.socket),
				Latest:  func() (audit.Report, bool) { return result, result.Complete },
			}.Write(c.stdout)
		}),
	}
}
