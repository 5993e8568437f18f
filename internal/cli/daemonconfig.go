package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/routes"
)

func (c *cli) daemonConfigCommand() *cobra.Command {
	var (
		merge               string
		flags, swarm, write bool
	)
	cmd := &cobra.Command{
		Use:   "daemon-config",
		Short: "Print safe dockerd settings for networks that name no driver",
		Long: `Print a bip and default-address-pools that this host does not use. They serve
docker0, and every network that does not name safe-ipam. Unlike the plugin's
choices they are made once, so run this while your VPNs are up.

With --merge it keeps the file's ranges where they are safe, and says what it changes.

With --swarm it prints an address pool for a new Swarm, which serves ingress and every
overlay that does not name safe-ipam. Only this host is looked at.`,
		Example: `  safe-ipam daemon-config --merge /etc/docker/daemon.json
  dockerd $(safe-ipam daemon-config --flags)
  docker swarm init $(safe-ipam daemon-config --swarm)`,
		Args: func(cmd *cobra.Command, args []string) error {
			if write && (merge == "" || merge == "-") {
				return errors.New("--write needs --merge FILE")
			}
			return cobra.NoArgs(cmd, args)
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case merge != "":
				return c.mergeDaemonFile(cmd, merge, write)
			case swarm:
				return c.printSwarmFlags(cmd)
			}
			return c.printDaemonConfig(cmd, flags)
		},
	}
	cmd.Flags().BoolVar(&flags, "flags", false, "print dockerd flags, for a Docker-in-Docker entrypoint")
	cmd.Flags().StringVar(&merge, "merge", "", "print this daemon.json `FILE` with the settings in it")
	cmd.Flags().BoolVar(&write, "write", false, "also replace that file, and keep the old one as FILE.bak")
	cmd.Flags().BoolVar(&swarm, "swarm", false, "print flags for docker swarm init")
	cmd.MarkFlagsMutuallyExclusive("flags", "merge")
	cmd.MarkFlagsMutuallyExclusive("swarm", "merge")
	return withSettings(c.withJSON(cmd), settings.Names())
}

func (c *cli) printSwarmFlags(cmd *cobra.Command) error {
	advisor, _, err := c.chooser(cmd)
	if err != nil {
		return err
	}
	flags, verdict, err := dockerd.SwarmFlags(advisor)
	if err != nil {
		return err
	}
	c.noteVerdict(verdict)
	if !verdict.Accepted {
		return exit(exitFinding)
	}
	return c.printFlags(flags)
}

func (c *cli) printFlags(flags []string) error {
	return report(c, flags, true, func() { c.printf("%s", strings.Join(flags, " ")) })
}

func (c *cli) printDaemonConfig(cmd *cobra.Command, asFlags bool) error {
	daemon, _ := dockerd.Find(dockerd.Search{Engine: c.target}) // If it is elsewhere, the program on the PATH stands in.
	h, err := c.daemonHost(cmd, daemon)
	if err != nil {
		return err
	}
	update, err := dockerd.Choose(h)
	if err != nil {
		return err
	}
	c.noteUpdate(update)
	if update.Refusal != "" {
		return exit(exitFinding)
	}
	if asFlags {
		return c.printFlags(update.Ranges.Flags())
	}
	_, err = c.stdout.Write(update.Edited.JSON())
	return err
}

// daemonHost gathers what a dockerd's ranges are judged against. It does without dockerd if it is down.
func (c *cli) daemonHost(cmd *cobra.Command, daemon dockerd.Daemon) (dockerd.Host, error) {
	ctx := cmd.Context()
	advisor, _, err := c.chooser(cmd)
	if err != nil {
		return dockerd.Host{}, err
	}
	snap, err := routes.NewTracker().Interfaces()
	if err != nil {
		return dockerd.Host{}, err
	}
	h := dockerd.Host{Advisor: advisor, Addresses: snap.Addresses}
	var engine *docker.Client
	if dockerd.AnyRunning() { // A call would have systemd start it.
		engine, _ = docker.Connect(ctx, c.target)
	}
	if engine != nil {
		context.AfterFunc(ctx, engine.Close)
		h.Networks, _ = engine.Networks(ctx) // Their bridges show them too.
		info, _ := engine.Info(ctx)
		h.SwarmPools = info.SwarmPools()
		h.Version = dockerd.VersionIn(info.ServerVersion) // Only root can ask the program that runs.
	}
	if h.Version == "" {
		h.Version = daemon.Version(ctx)
	}
	h.NamesDockerRange = func() bool {
		list := references.Find(ctx, engine, h.Networks)
		c.noteEach("Docker stays in its usual range, which a firewall rule may name: ", list.Unread...)
		return list.MayNameDockerRange()
	}
	return h, nil
}

func (c *cli) noteUpdate(update dockerd.Update) {
	c.noteEach("", slices.Concat(update.Notes, update.Effects)...)
	if problem := cmp.Or(update.Refusal, update.Unusable); problem != "" {
		c.notef("%s", problem)
	}
}

// A writeResult is the JSON of daemon-config --write.
type writeResult struct {
	Changed bool            `json:"changed"`
	File    string          `json:"file"`
	Backup  string          `json:"backup,omitempty"`
	Changes []string        `json:"changes"`
	Config  json.RawMessage `json:"config"`
}

func (c *cli) mergeDaemonFile(cmd *cobra.Command, path string, write bool) error {
	given, err := dockerd.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		c.notef("%s does not exist, so there is nothing to merge with", path)
	} else if err != nil {
		return err
	}
	daemon := dockerd.ForFile(path, given, c.target)
	h, err := c.daemonHost(cmd, daemon)
	if err != nil {
		return err
	}
	update, err := daemon.SafeRanges(h)
	if err != nil {
		return err
	}
	c.noteUpdate(update)
	if update.Refusal != "" {
		return exit(exitFinding)
	}
	c.noteEach("", update.Changes...)
	result := writeResult{File: path, Changes: append([]string{}, update.Changes...), Config: update.Edited.JSON()}
	if len(update.Changes) == 0 {
		c.notef("dockerd's ranges need no change, so %s stays as it is", path)
	} else if write {
		backup, err := daemon.Install(cmd.Context(), update.Edited)
		if err != nil {
			return fmt.Errorf("%s is unchanged: %w", path, err)
		}
		c.tellDockerdRanges(h.Advisor)
		result.Changed = true
		result.Backup = backup
		if backup != "" {
			c.notef("the old file is kept as %s", backup)
		}
		c.notef("wrote %s; restart Docker to apply it, and run 'safe-ipam move --colliding' for the networks that exist", path)
	}
	if pending := update.PendingBIP; pending.IsValid() && (write || len(update.Changes) == 0) {
		c.notef("docker0 gets %s when Docker next starts with no container running; under live-restore, stop them all for that restart",
			pending)
	}
	if write && c.json {
		return report(c, result, true, func() {})
	}
	_, err = c.stdout.Write(update.Edited.JSON())
	return err
}
