package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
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
			if merge != "" {
				return c.mendDaemonFile(cmd, merge, write)
			}
			return c.printDaemonConfig(cmd, flags, swarm)
		},
	}
	cmd.Flags().BoolVar(&flags, "flags", false, "print dockerd flags, for a Docker-in-Docker entrypoint")
	cmd.Flags().StringVar(&merge, "merge", "", "print this daemon.json `FILE` with the settings in it")
	cmd.Flags().BoolVar(&write, "write", false, "also replace that file, and keep the old one as FILE.bak")
	cmd.Flags().BoolVar(&swarm, "swarm", false, "print flags for docker swarm init")
	cmd.MarkFlagsMutuallyExclusive("flags", "merge")
	cmd.MarkFlagsMutuallyExclusive("swarm", "merge")
	c.addJSONFlag(cmd)
	addSettingFlags(cmd, settings.Names())
	return cmd
}

func (c *cli) printDaemonConfig(cmd *cobra.Command, asFlags, swarm bool) error {
	advisor, _, err := c.daemonAdvisor(cmd)
	if err != nil {
		return err
	}
	var (
		config  daemonjson.Config
		flags   []string
		verdict api.Verdict
	)
	if swarm {
		flags, verdict, err = daemonjson.SwarmFlags(advisor)
	} else {
		config, verdict, err = daemonjson.Choose(advisor)
		flags = config.Flags()
	}
	if err != nil {
		return err
	}
	if c.noteVerdict(verdict); !verdict.Accepted {
		return exit(exitFinding)
	}
	if asFlags || swarm {
		return report(c, flags, true, func() { c.printf("%s", strings.Join(flags, " ")) })
	}
	content, err := new(daemonjson.File).Merge(config)
	if err == nil {
		_, err = c.stdout.Write(content)
	}
	return err
}

// daemonAdvisor warns if the host is not yet as it will be, as early in a boot.
func (c *cli) daemonAdvisor(cmd *cobra.Command) (api.Advisor, *host.Snapshot, error) {
	advisor, _, err := c.advisor(cmd)
	if err != nil {
		return nil, nil, err
	}
	snap, err := readHost()
	if err == nil && len(snap.Uplinks) == 0 {
		c.notef("this host has no uplink yet, so its LAN cannot be avoided; run this again once it has a default route")
	}
	return advisor, snap, err
}

func (c *cli) mendDaemonFile(cmd *cobra.Command, path string, write bool) error {
	file, err := daemonjson.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		c.notef("%s does not exist, so there is nothing to merge with", path)
	} else if err != nil {
		return err
	}
	daemon := dockerd.Reading(path, file, c.engine)
	site, err := c.daemonHost(cmd)
	if err != nil {
		return err
	}
	mending, err := daemon.Mend(site)
	if err != nil {
		return err
	}
	if c.noteVerdict(api.Verdict{Accepted: mending.Refusal == "", Refusal: mending.Refusal, Warnings: slices.Compact(mending.Notes)}); mending.Refusal != "" {
		return exit(exitFinding)
	}
	for _, change := range mending.Changes {
		c.notef("%s", change)
	}
	if len(mending.Changes) == 0 {
		c.notef("dockerd's ranges need no change, so %s stays as it is", path)
	} else if write {
		if err := c.writeDaemonFile(cmd.Context(), daemon, mending.Content); err != nil {
			return fmt.Errorf("%s is unchanged: %w", path, err)
		}
	}
	_, err = c.stdout.Write(mending.Content)
	return err
}

// daemonHost finds Docker's networks by their bridges too, since dockerd may be down.
func (c *cli) daemonHost(cmd *cobra.Command) (h dockerd.Host, err error) {
	advisor, snap, err := c.daemonAdvisor(cmd)
	if err != nil {
		return h, err
	}
	var networks []engine.Network
	if docker, err := engine.Connect(cmd.Context(), c.engine); err == nil {
		defer docker.Close()
		networks, _ = docker.Networks(cmd.Context())
	}
	h = dockerd.Host{Advisor: advisor, Occupied: engine.Occupied(networks)}
	for _, own := range snap.Addresses {
		if own.Container && own.Addr.Is4() {
			h.Occupied.Bridges, h.Occupied.Replaces = append(h.Occupied.Bridges, own.Link), append(h.Occupied.Replaces, own.Subnet)
		}
		if own.Link == "docker0" && own.Addr.Is4() {
			h.Docker0 = netip.PrefixFrom(own.Addr, own.Subnet.Bits())
		}
	}
	for _, n := range networks {
		if n.Name == "bridge" && len(n.Subnets) > 0 {
			h.Containers = n.Subnets[0].InUse
		}
	}
	return h, nil
}

func (c *cli) writeDaemonFile(ctx context.Context, d dockerd.Daemon, content []byte) error {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	objection, err := d.ObjectionTo(ctx, content)
	if err != nil {
		return err
	}
	if objection != "" {
		return fmt.Errorf("dockerd would not start with the result; mend what it says, and run this again: %s", objection)
	}
	backup, err := d.File.Replace(content)
	if err != nil {
		return err
	}
	if backup != "" {
		c.notef("the old file is kept as %s", backup)
	}
	c.notef("wrote %s; restart Docker to apply it, and run 'safe-ipam move --colliding' for the networks that exist", d.Path)
	return nil
}
