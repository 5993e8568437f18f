// Package cli has the commands, and their output.
package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/docker/cli/cli-plugins/metadata"
	"github.com/spf13/cobra"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/setup"
	"safe-ipam/plugin"
)

// The exit statuses other than success.
const (
	exitFinding = 1 // a refusal or a finding
	exitTrouble = 2 // bad usage, or could not tell
)

// An exit ends a command that has already said all there is to say.
type exit int

func (e exit) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// A cli holds what all commands share.
type cli struct {
	stdout, stderr io.Writer
	socket         string
	json           bool
	target         docker.Target
	build          build
	started        bool // An error before a command starts is one of usage.
}

// Run runs a command line, which starts with the program's name, and returns its exit status.
func Run(args []string, version, commit string) int {
	c := &cli{stdout: os.Stdout, stderr: os.Stderr, target: docker.NewTarget(), build: newBuild(version, commit)}
	root := c.rootCommand()
	if filepath.Base(args[0]) == dockerPluginName {
		root = c.underDocker(root)
	}
	root.SetOut(c.stdout)
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil && completion != root {
		completion.Example = "  source <(safe-ipam completion bash)"
	}
	root.SetArgs(args[1:])

	cmd, err := root.ExecuteC()
	var status exit
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	case errors.As(err, new(setup.Refusal)):
		c.notef("%v", err)
		return exitFinding
	case !c.started:
		c.notef("%v; see '%s --help'", strings.Join(strings.Fields(err.Error()), " "), cmd.CommandPath())
	default:
		c.notef("%v", err)
	}
	return exitTrouble
}

func (c *cli) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "safe-ipam",
		Short: "Keep Docker networks off the ranges that this host uses",
		Long: `Keep Docker networks off the ranges that this host uses.

Exit status: 0 fine, 1 a refusal or a finding, 2 bad usage or could not tell.`,
		Example: `  safe-ipam doctor
  safe-ipam check -f compose.yaml`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().StringVar(&c.socket, "socket", plugin.DefaultSocket, "the plugin's socket")
	root.AddCommand(c.installCommand(), c.uninstallCommand(), c.setCommand(), c.guardCommand(), c.wrapCommand(), c.serveCommand(), c.agentCommand(),
		c.metricsCommand(), c.pickCommand(), c.checkCommand(), c.statusCommand(), c.doctorCommand(),
		c.moveCommand(), c.daemonConfigCommand(), c.repairCommand(), c.versionCommand())
	root.PersistentPreRun = func(*cobra.Command, []string) { c.started = true }
	return root
}

// interruptible has Ctrl-C, a hang-up or SIGTERM end a command's context, and not the process.
func interruptible(run func(*cobra.Command, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
		defer stop()
		cmd.SetContext(ctx)
		return run(cmd, args)
	}
}

// dockerPluginName is the file name under which the docker command finds us.
const dockerPluginName = metadata.NamePrefix + "ipam"

// underDocker turns root into "docker ipam". The docker command runs a plugin
// with its own arguments, global flags included.
func (c *cli) underDocker(root *cobra.Command) *cobra.Command {
	docker := &cobra.Command{
		Use: "docker", TraverseChildren: true, SilenceErrors: true, SilenceUsage: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	docker.Flags().AddFlagSet(c.target.Flags)

	root.Use = "ipam"
	// A command without a parent reports an unknown subcommand by itself.
	root.Args, root.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	docker.AddCommand(root, &cobra.Command{
		Use:    metadata.MetadataSubcommandName,
		Hidden: true,
		RunE: func(*cobra.Command, []string) error {
			return json.NewEncoder(c.stdout).Encode(metadata.Metadata{
				SchemaVersion: "0.1.0", Vendor: "safe-ipam", Version: c.build.Version, ShortDescription: root.Short,
			})
		},
	})
	return docker
}

type build struct {
	Version  string `json:"version"`
	Commit   string `json:"commit"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func newBuild(version, commit string) build {
	var revision string
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, s := range info.Settings {
			if s.Key == "vcs.revision" {
				revision = s.Value
			}
		}
	}
	return build{cmp.Or(version, "devel"), cmp.Or(commit, revision, "unknown"), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
}

func (c *cli) versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version and the commit",
		Example: "  safe-ipam version --json",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			b := c.build
			return report(c, b, true, func() { c.printf("safe-ipam %s (commit %s, %s, %s)", b.Version, b.Commit, b.Go, b.Platform) })
		},
	}
	return c.withJSON(cmd)
}
