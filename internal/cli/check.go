package cli

import (
	"errors"
	"io"
	"strings"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"safe-ipam/internal/api"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/compose/repin"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
)

func (c *cli) checkCommand() *cobra.Command {
	var (
		opts               compose.Options
		options            []string
		strict, fix, write bool
	)
	cmd := &cobra.Command{
		Use:   "check [SUBNET... | -f FILE...]",
		Short: "Judge subnets or a Compose file before they are deployed",
		Long: `Judge subnets, or the networks of a Compose project whichever driver they name, as
the plugin would. With no argument it finds the project as Compose does. It
reserves nothing, and exits with 1 if any is refused.

--fix shows the smallest local change that moves a refused pin and every mention of
its addresses: variables in .env, or else an override file. --write makes it.`,
		Example: `  safe-ipam check 172.30.0.0/16
  safe-ipam check --fix --write
  safe-ipam check --strict -f compose.yaml -f compose.prod.yaml`,
		Args: func(_ *cobra.Command, subnets []string) error {
			switch {
			case len(subnets) > 0 && len(opts.Files) > 0:
				return errors.New("give either subnets or -f FILE")
			case len(subnets) == 0 && len(options) > 0:
				return errors.New("--ipam-opt is for subnets; a Compose file has its own options")
			case write && !fix:
				return errors.New("--write goes with --fix")
			case len(subnets) > 0 && fix:
				return errors.New("--fix is for a Compose project; 'safe-ipam pick' prints a free subnet")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, subnets []string) error {
			logrus.SetOutput(io.Discard)
			logrus.AddHook(&composeNotes{c, map[string]bool{}})
			opts.MoreFlags = settingFlags(cmd)
			if fix {
				return c.fixProject(cmd, opts, strict, write)
			}
			var project *compose.Project
			var err error
			if len(subnets) > 0 {
				project, err = subnetProject(subnets, options)
			} else {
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
	cmd.Flags().BoolVar(&strict, "strict", false, "fail on warnings too, and if the plugin's settings or Docker's host cannot be seen")
	cmd.Flags().BoolVar(&fix, "fix", false, "show the change that moves the project's refused pins")
	cmd.Flags().BoolVar(&write, "write", false, "with --fix, make that change")
	cmd.MarkFlagsMutuallyExclusive("file", "ipam-opt")
	return withSettings(c.withJSON(cmd), settings.Names())
}

func (c *cli) check(cmd *cobra.Command, project *compose.Project, strict bool) error {
	needsEngine := strict || project.Name != ""
	site, err := c.surveySite(cmd, needsEngine)
	if err != nil {
		return err
	}
	result, err := compose.Check(project, *site)
	// Subnets alone need dockerd only to name the network that is in their way.
	if err == nil && !needsEngine && api.AnyOf(result.Findings, api.Error) && c.target.Socket() != "" && !c.isStopped() {
		named, unreachable := compose.Survey(cmd.Context(), c.target, true)
		named.Advisor = site.Advisor
		named.IsPlugin = site.IsPlugin
		if unreachable == nil {
			result, err = compose.Check(project, *named)
		}
	}
	if err != nil {
		return err
	}
	return c.reportCheck(site, checkResult{Report: result}, strict, func() { c.printCheck(result) })
}

// A checkResult is the JSON of check.
type checkResult struct {
	compose.Report
	// Change is there with --fix.
	Change *repin.Plan `json:"change,omitempty"`
}

// surveySite finds out where a project would be deployed.
func (c *cli) surveySite(cmd *cobra.Command, askEngine bool) (*compose.Site, error) {
	site, err := compose.Survey(cmd.Context(), c.target, askEngine)
	if err != nil {
		c.notef("Docker cannot be reached, so a project that is already up may seem to collide with itself: %v", err)
	}
	site.Advisor, site.IsPlugin, err = c.chooser(cmd)
	return site, err
}

func (c *cli) reportCheck(site *compose.Site, result checkResult, strict bool, asText func()) error {
	var unseen []string // why a deployment might not go as the check did
	if site.Elsewhere != nil {
		unseen = append(unseen, "Docker's host: "+site.Elsewhere.Error())
	}
	if site.Installed && !site.IsPlugin && c.socket != "" {
		unseen = append(unseen, "the installed plugin's settings: run this as root, or in the docker group with the agent installed, "+
			"and see that the plugin is enabled")
	}
	result.Skipped = append(result.Skipped, unseen...)
	c.noteEach("could not read ", result.Skipped...)
	c.noteEach("a file cannot be used as it is now: ", result.BadFiles...)
	failed := api.AnyOf(result.Findings, api.Error) || strict && api.AnyOf(result.Findings, api.Warning)
	err := report(c, result, !failed, asText)
	if err == nil && strict && len(unseen)+len(result.BadFiles) > 0 {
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
		if _, err := ipam.ParsePin(ipam.Pin{Subnet: subnet, Options: options}); err != nil {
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
			c.printOK(place(s.File, s.Network) + s.Subnet.String())
		}
	}
	c.printReport(result.Fix, result.Findings)
	if len(result.Subnets)+len(result.Findings) == 0 {
		c.printOK("no subnet is pinned, and no network is left unprotected")
	}
}

func (c *cli) pickCommand() *cobra.Command {
	var req ipam.PickRequest
	cmd := &cobra.Command{
		Use:   "pick",
		Short: "Print a subnet that this host does not use",
		Long: `Print a subnet that this host does not use. It reserves nothing, and needs
neither Docker, the plugin nor root.`,
		Example: `  docker network create --subnet "$(safe-ipam pick --size 22)" backend`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			longest := 32
			if req.IPv6 {
				longest = 128
			}
			if cmd.Flags().Changed("size") && (req.Size < 1 || req.Size > longest) {
				return errors.New("--size is a prefix length: from 1 to 32, or to 128 with --ipv6")
			}
			advisor, _, err := c.chooser(cmd)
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
