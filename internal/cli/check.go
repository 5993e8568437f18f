package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit/compose"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/ipam"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

func (c *cli) checkCommand() *cobra.Command {
	var (
		opts    compose.Options
		options []string
		strict  bool
	)
	cmd := &cobra.Command{
		Use:   "check [SUBNET... | -f FILE...]",
		Short: "Judge subnets or a Compose file before they are deployed",
		Long: `Judge subnets, or the networks of a Compose project whichever driver they name, as
the plugin would. With no argument it finds the project as Compose does. It
reserves nothing, and exits with 1 if any is refused.`,
		Example: `  safe-ipam check 172.30.0.0/16
  safe-ipam check --strict -f compose.yaml -f compose.prod.yaml`,
		Args: func(_ *cobra.Command, subnets []string) error {
			switch {
			case len(subnets) > 0 && len(opts.Files) > 0:
				return errors.New("give either subnets or -f FILE")
			case len(subnets) == 0 && len(options) > 0:
				return errors.New("--ipam-opt is for subnets; a Compose file has its own options")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, subnets []string) error {
			var project *compose.Project
			var err error
			if len(subnets) > 0 {
				project, err = subnetProject(subnets, options)
			} else {
				logrus.SetOutput(io.Discard)
				logrus.AddHook(&composeNotes{c, map[string]bool{}})
				project, err = compose.Load(cmd.Context(), opts)
			}
			if err != nil {
				return err
			}
			return c.check(cmd, project, strict)
		},
	}
	cmd.Flags().StringArrayVarP(&opts.Files, "file", "f", nil, "a Compose file, or - for standard input; may be repeated")
	cmd.Flags().StringArrayVar(&opts.EnvFiles, "env-file", nil, "a file of variables, in place of .env")
	cmd.Flags().StringVarP(&opts.ProjectName, "project-name", "p", "", "the Compose project's name")
	cmd.Flags().StringArrayVar(&options, "ipam-opt", nil, "an option for the subnets, such as network-driver=macvlan")
	cmd.Flags().BoolVar(&strict, "strict", false, "fail on warnings too, and if the plugin's settings or the engine's host cannot be seen")
	cmd.MarkFlagsMutuallyExclusive("file", "ipam-opt")
	return withSettings(c.withJSON(cmd), settings.Names())
}

func (c *cli) check(cmd *cobra.Command, project *compose.Project, strict bool) error {
	site, err := compose.Survey(cmd.Context(), c.target, strict || project.Name != "") // Subnets alone do not need the engine.
	if err != nil {
		c.notef("Docker cannot be reached, so a project that is already up may seem to collide with itself: %v", err)
	}
	if site.Advisor, site.IsPlugin, err = c.advisor(cmd); err != nil {
		return err
	}
	var unseen []string // why a deployment might not go as the check did
	if site.Elsewhere != nil {
		unseen = append(unseen, "the engine's host: "+site.Elsewhere.Error())
	}
	if site.Installed && !site.IsPlugin && c.socket != "" {
		unseen = append(unseen, "the installed plugin's settings: run this as root, or in the docker group with the agent installed, and see that the plugin is enabled")
	}
	result, err := compose.Check(project, *site)
	if err != nil {
		return err
	}
	result.Skipped = append(result.Skipped, unseen...)
	c.noteEach("could not read ", result.Skipped...)
	failed := api.AnyOf(result.Findings, api.Error) || strict && api.AnyOf(result.Findings, api.Warning)
	if err = report(c, result, !failed, func() { c.printCheck(result) }); err == nil && strict && len(unseen) > 0 {
		return exit(exitTrouble)
	}
	return err
}

// subnetProject makes a mistyped argument bad usage, and not a refusal.
func subnetProject(subnets, assignments []string) (*compose.Project, error) {
	options := map[string]string{}
	for _, assignment := range assignments {
		name, value, _ := strings.Cut(assignment, "=")
		options[name] = value
	}
	for _, subnet := range subnets {
		if subnet == "" {
			return nil, errors.New("a subnet is empty; write it like 10.20.0.0/16")
		}
		if _, err := ipam.ParsePin(api.Pin{Subnet: subnet, Options: options}); err != nil {
			return nil, err
		}
	}
	return compose.FromSubnets(subnets, options), nil
}

// composeNotes passes on what compose-go logs, such as a variable that is not set.
type composeNotes struct {
	*cli
	said map[string]bool
}

func (*composeNotes) Levels() []logrus.Level { return logrus.AllLevels[:logrus.InfoLevel] }

func (n *composeNotes) Fire(entry *logrus.Entry) error {
	if !n.said[entry.Message] && !strings.Contains(entry.Message, "`version` is obsolete") {
		n.said[entry.Message] = true
		n.notef("%s", entry.Message)
	}
	return nil
}

func (c *cli) printCheck(result compose.Report) {
	for _, s := range result.Subnets {
		if s.Accepted {
			c.printf("ok: %s%s", place(s.File, s.Network), s.Subnet)
		}
	}
	c.printFindings(result.Findings)
	if len(result.Subnets)+len(result.Findings) == 0 {
		c.printf("ok: no subnet is pinned, and no network is left unprotected")
	}
}

func (c *cli) pickCommand() *cobra.Command {
	var req api.PickRequest
	cmd := &cobra.Command{
		Use:   "pick",
		Short: "Print a subnet that this host does not use",
		Long: `Print a subnet that this host does not use. It reserves nothing, and needs
neither Docker, the plugin nor root.`,
		Example: `  docker network create --subnet "$(safe-ipam pick --size 22)" backend`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("size") && (req.Size < 1 || req.Size > 128 || req.Size > 32 && !req.IPv6) {
				return errors.New("--size is a prefix length: from 1 to 32, or to 128 with --ipv6")
			}
			advisor, _, err := c.advisor(cmd)
			if err != nil {
				return err
			}
			verdict, err := advisor.Pick(req)
			if err != nil {
				return err
			}
			c.noteVerdict(verdict)
			return report(c, verdict, verdict.Accepted, func() {
				if verdict.Accepted {
					c.printf("%s", verdict.Subnet)
				}
			})
		},
	}
	cmd.Flags().IntVar(&req.Size, "size", 0, "prefix length (default: the pool's block size)")
	cmd.Flags().BoolVar(&req.IPv6, "ipv6", false, "pick an IPv6 subnet")
	return withSettings(c.withJSON(cmd), settings.Names())
}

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
				return c.mergeDaemonFile(cmd, merge, write)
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
	return withSettings(c.withJSON(cmd), settings.Names())
}

func (c *cli) printDaemonConfig(cmd *cobra.Command, asFlags, swarm bool) error {
	h, err := c.daemonHost(cmd)
	if err != nil {
		return err
	}
	var (
		config  dockerd.Ranges
		flags   []string
		verdict api.Verdict
	)
	if swarm {
		flags, verdict, err = dockerd.SwarmFlags(h.Advisor)
	} else {
		config, verdict, err = dockerd.Choose(h.Advisor)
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
	content, err := new(dockerd.File).Merge(config)
	if err == nil {
		_, err = c.stdout.Write(content)
	}
	return err
}

// daemonHost warns if the host is not yet as it will be, as early in a boot.
func (c *cli) daemonHost(cmd *cobra.Command) (dockerd.Host, error) {
	advisor, _, err := c.advisor(cmd)
	if err != nil {
		return dockerd.Host{}, err
	}
	snap, err := routes.NewTracker().Snapshot(host.Query{Settings: settings.Parse(nil)})
	if err != nil {
		return dockerd.Host{}, err
	}
	if len(snap.Uplinks) == 0 {
		c.notef("this host has no uplink yet, so its LAN cannot be avoided; run this again once it has a default route")
	}
	return dockerd.Host{Advisor: advisor, Addresses: snap.Addresses}, nil
}

func (c *cli) mergeDaemonFile(cmd *cobra.Command, path string, write bool) error {
	given, err := dockerd.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		c.notef("%s does not exist, so there is nothing to merge with", path)
	} else if err != nil {
		return err
	}
	h, err := c.daemonHost(cmd)
	if err != nil {
		return err
	}
	h.Networks, _ = c.networks(cmd.Context()) // Their bridges show them too.
	daemon := dockerd.ForFile(path, given, c.target)
	update, err := daemon.SafeRanges(h)
	if err != nil {
		return err
	}
	if c.noteVerdict(api.Verdict{Accepted: update.Refusal == "", Refusal: update.Refusal, Warnings: slices.Compact(update.Notes)}); update.Refusal != "" {
		return exit(exitFinding)
	}
	c.noteEach("", update.Changes...)
	if len(update.Changes) == 0 {
		c.notef("dockerd's ranges need no change, so %s stays as it is", path)
	} else if write {
		backup, err := daemon.Install(cmd.Context(), update.Content)
		if err != nil {
			return fmt.Errorf("%s is unchanged: %w", path, err)
		}
		if backup != "" {
			c.notef("the old file is kept as %s", backup)
		}
		c.notef("wrote %s; restart Docker to apply it, and run 'safe-ipam move --colliding' for the networks that exist", path)
	}
	_, err = c.stdout.Write(update.Content)
	return err
}
