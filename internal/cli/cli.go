// Package cli has the commands, and their output.
package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/docker/cli/cli-plugins/metadata"
	"github.com/spf13/cobra"

	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/terminal"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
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
	stdout, stderr terminal.Printer
	socket         string
	json           bool
	target         docker.Target
	build          build
	start          settings.Start // see ownSettings
	given          settings.Given
	untold         []netip.Prefix // what docker0 is to have, if the plugin would not hear of it

	started bool // An error before a command starts is one of usage.
}

// Run runs a command line, which starts with the program's name, and returns its exit status.
func Run(args []string, version, commit string) int {
	c := &cli{stdout: terminal.NewPrinter(os.Stdout), stderr: terminal.NewPrinter(os.Stderr), target: docker.NewTarget()}
	c.build = build{cmp.Or(version, "devel"), cmp.Or(commit, "unknown"), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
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
	case codes.Of(err) == codes.Declined:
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
		Example: `  sudo safe-ipam protect
  safe-ipam doctor 10.20.0.5
  safe-ipam check --fix`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().StringVar(&c.socket, "socket", client.DefaultSocket, "the plugin's socket")
	cobra.EnableCommandSorting = false
	for _, group := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Protect this host:", []*cobra.Command{c.protectCommand(), c.unprotectCommand(), c.setCommand(), c.wrapCommand()}},
		{"See how it stands:", []*cobra.Command{c.statusCommand(), c.doctorCommand(), c.metricsCommand()}},
		{"Choose or check a subnet:", []*cobra.Command{c.pickCommand(), c.checkCommand()}},
		{"Mend a problem:", []*cobra.Command{c.moveCommand(), c.repairCommand()}},
		{
			"Set up one part at a time:",
			[]*cobra.Command{c.installCommand(), c.uninstallCommand(), c.daemonConfigCommand(), c.guardCommand()},
		},
		{"Run a part as a process:", []*cobra.Command{c.serveCommand(), c.agentCommand()}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title})
		for _, cmd := range group.commands {
			cmd.GroupID = group.title
			root.AddCommand(cmd)
		}
	}
	root.AddCommand(c.versionCommand())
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

// collectRarely suits a command that ends at once.
// Its heap stays small, and each collection takes a core from dockerd's answers.
func collectRarely() {
	debug.SetGCPercent(800)
}

// dockerPluginName is the file name under which the docker command finds us.
const dockerPluginName = metadata.NamePrefix + "ipam"

// underDocker turns root into "docker ipam". The docker command runs a plugin
// with its own arguments, global flags included.
func (c *cli) underDocker(root *cobra.Command) *cobra.Command {
	docker := &cobra.Command{
		Use:               "docker",
		TraverseChildren:  true,
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	docker.Flags().AddFlagSet(c.target.Flags)

	root.Use = "ipam"
	// A command without a parent reports an unknown subcommand by itself.
	root.Args = cobra.NoArgs
	root.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	docker.AddCommand(root, &cobra.Command{
		Use:    metadata.MetadataSubcommandName,
		Hidden: true,
		RunE: func(*cobra.Command, []string) error {
			return json.NewEncoder(c.stdout).Encode(metadata.Metadata{
				SchemaVersion:    "0.1.0",
				Vendor:           "safe-ipam",
				Version:          c.build.Version,
				ShortDescription: root.Short,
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

// printf writes one line of the result.
func (c *cli) printf(format string, args ...any) {
	c.stdout.Line(terminal.Plain.Span(fmt.Sprintf(format, args...)))
}

// notef writes one line of diagnostics.
func (c *cli) notef(format string, args ...any) {
	c.stderr.Line(terminal.Plain.Span("safe-ipam: " + fmt.Sprintf(format, args...)))
}

func (c *cli) noteEach(lead string, lines ...string) {
	for _, line := range lines {
		c.stderr.Text("safe-ipam: ", lead+line)
	}
}

func (c *cli) withJSON(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().BoolVar(&c.json, "json", false, "print JSON")
	return cmd
}

func (c *cli) jsonEncoder(indent string) *json.Encoder {
	encoder := json.NewEncoder(c.stdout)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	return encoder
}

// report prints a result as JSON if --json was given, and else as text. The
// command then exits with 1 unless the result is fine.
func report[Result any](c *cli, result Result, fine bool, asText func()) error {
	if !c.json {
		asText()
	} else if err := c.jsonEncoder("  ").Encode(result); err != nil {
		return err
	}
	if !fine {
		return exit(exitFinding)
	}
	return nil
}

// noteVerdict prints all of a verdict on a picked subnet but the subnet.
func (c *cli) noteVerdict(verdict ipam.Verdict) {
	c.noteEach("could not read ", verdict.Skipped...)
	c.noteEach("a file cannot be used as it is now: ", verdict.BadFiles...)
	c.noteEach("", verdict.Warnings...)
	if !verdict.Accepted {
		c.notef("%s", verdict.Refusal)
	}
}

func (c *cli) printSettings(values []settings.Value) {
	for _, v := range values {
		c.printf("%s is %s", v.Name, cmp.Or(v.Value, "at its default"))
	}
}
