// Command safe-ipam is a Docker IPAM plugin that keeps container networks off
// the ranges that the host uses, and the command line that goes with it.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"safe-ipam/internal/engine"
	"safe-ipam/internal/install"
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
	engine         engine.Target
	started        bool // An error before a command starts is one of usage.
}

func main() {
	c := &cli{stdout: os.Stdout, stderr: os.Stderr, engine: engine.NewTarget()}
	os.Exit(c.run(filepath.Base(os.Args[0]), os.Args[1:]))
}

func (c *cli) run(program string, args []string) int {
	root := c.rootCommand()
	if program == dockerPluginName {
		root = c.underDocker(root)
	}
	root.SetOut(c.stdout)
	root.SetErr(c.stderr)
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil && completion != root {
		completion.Example = "  source <(safe-ipam completion bash)"
	}
	root.SetArgs(args)

	cmd, err := root.ExecuteC()
	var status exit
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	case errors.As(err, new(install.Refusal)):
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

// interruptible returns a context that ends with Ctrl-C, a hang-up or SIGTERM.
func interruptible() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
}
