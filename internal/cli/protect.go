package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/protect"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/terminal"
)

func (c *cli) protectCommand() *cobra.Command {
	var (
		opts                                   protect.Options
		dryRun, check, yes, restart, noRestart bool
		noDaemonConfig                         bool
	)
	names := slices.DeleteFunc(settings.AllNames(), func(name settings.Name) bool { return name == settings.ProtectHost })
	cmd := &cobra.Command{
		Use:   "protect",
		Short: "Keep every network on this host off the ranges that it uses",
		Long: `Take this host from any state to protected. It prints its plan, asks once, and does
only what is missing:

  1. It installs or upgrades the driver and the agent, with the given settings
     and the files in /etc/safe-ipam.
  2. It has Docker cut its usual ranges into /24s, as far as this host does not
     use them, and if need be moves docker0.
  3. It restarts Docker, if no container is running. Until the next restart or
     reboot, the agent steers Docker away from the ranges in use.
  4. It moves the networks that collide. Their containers keep running.

It works before Docker's first start too. If it is interrupted, run it again.
'safe-ipam unprotect' takes it back.`,
		Example: `  sudo safe-ipam protect
  sudo safe-ipam protect --yes --exclude 10.20.0.0/16
  sudo safe-ipam protect --check --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			opts.Settings = givenSettings(cmd, names)
			c.keepBlankLists(opts.Settings)
			if restart {
				opts.Restart = protect.Always
			} else if noRestart {
				opts.Restart = protect.Never
			}
			if cmd.Flags().Changed("no-daemon-config") {
				opts.LeaveFile = &noDaemonConfig
			}
			c.completeOptions(cmd, &opts)
			plan, err := protect.Plan(cmd.Context(), opts)
			switch {
			case err != nil:
				return err
			case dryRun || check:
				return report(c, plan, dryRun || plan.AsAsked() && !plan.Has(protect.Todo, protect.Pending, protect.Failed),
					func() { c.printPlan(plan) })
			case !plan.Has(protect.Todo):
				if plan.Has(protect.Failed) {
					plan.Notes = append(plan.Notes, "nothing was changed")
				}
				return c.reportProtect(plan, func() { c.printPlan(plan) })
			}
			if err := c.confirm(plan, yes); err != nil {
				return err
			}
			return interruptible(func(cmd *cobra.Command, _ []string) error { return c.applyPlan(cmd, opts, plan) })(cmd, nil)
		},
	}
	cmd.Flags().BoolVar(&opts.Guard, "guard", false, "also turn on the guard, which refuses a harmful pin before it does harm")
	cmd.Flags().BoolVar(&opts.Unsupervised, "unsupervised", false, "allow --guard where nothing can make it fail open")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "print the plan, and change nothing")
	cmd.Flags().BoolVar(&check, "check", false, "like --dry-run, but exit with 1 if there is anything to do")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&restart, "restart", false, "restart Docker even if that stops containers, and start those again")
	cmd.Flags().BoolVar(&noRestart, "no-restart", false, "never restart Docker")
	cmd.Flags().BoolVar(&noDaemonConfig, "no-daemon-config", false,
		"leave daemon.json to its owner from now on, and print the keys for it; =false ends that")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "check")
	cmd.MarkFlagsMutuallyExclusive("restart", "no-restart")
	addDaemonFlags(cmd.Flags(), &opts.Daemon)
	for _, name := range names {
		addSetting(cmd, name, "")
	}
	return c.withJSON(cmd)
}

func (c *cli) completeOptions(cmd *cobra.Command, opts *protect.Options) {
	logrus.SetOutput(io.Discard) // What compose-go has to say of a project's files is beside the point.
	opts.Daemon.Engine = c.target
	opts.Socket = c.socket
	opts.Progress = func(doing string) { c.notef("%s", doing) }
	opts.LastSettings = func() settings.Record {
		last, _ := c.lastSettings(cmd.Context())
		return last
	}
}

// confirm shows the plan, and asks unless the answer is given. Beside JSON, that goes to stderr.
func (c *cli) confirm(plan protect.Result, yes bool) error {
	_, noTerminal := unix.IoctlGetTermios(int(os.Stdin.Fd()), unix.TCGETS)
	dialogue := *c
	if c.json {
		dialogue.stdout = c.stderr
	}
	if !c.json || !yes {
		dialogue.printPlan(plan)
	}
	switch {
	case yes:
		return nil
	case noTerminal != nil:
		return errors.New("there is no terminal to ask on, so nothing was changed; add --yes")
	}
	_, _ = dialogue.stdout.Write([]byte("Go ahead? [y/N] "))
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		c.notef("nothing was changed")
		return exit(exitFinding)
	}
	return nil
}

// applyPlan prints each step as it ends, with only what the plan has not said.
func (c *cli) applyPlan(cmd *cobra.Command, opts protect.Options, plan protect.Result) error {
	if !c.json {
		c.printf("")
	}
	progress := c.startProgress()
	opts.Progress = progress.say
	opts.StepEnded = func(s protect.Step) {
		if slices.ContainsFunc(plan.Steps, func(planned protect.Step) bool { return planned.Detail == s.Detail }) {
			s.Detail = ""
			s.Effects = nil
			s.DaemonJSON = nil
		}
		if !c.json && (s.State != protect.OK || s.Detail != "") {
			progress.show(func() { c.printProtectSteps([]protect.Step{s}) })
		}
	}
	result, err := protect.Apply(cmd.Context(), opts, plan)
	progress.end()
	if err != nil {
		return err
	}
	return c.reportProtect(result, func() {
		c.printNotes(slices.DeleteFunc(result.Notes, func(note string) bool { return slices.Contains(plan.Notes, note) }))
		c.printSummary(result.Protection)
	})
}

func (c *cli) reportProtect(result protect.Result, asText func()) error {
	if c.json {
		c.noteEach("", result.Notes...)
	}
	err := report(c, result, result.AsAsked(), asText)
	if result.Has(protect.Failed) {
		return exit(exitTrouble)
	}
	return err
}

func (c *cli) printPlan(plan protect.Result) {
	c.printSummary(plan.Protection)
	c.printf("")
	c.printProtectSteps(plan.Steps)
	c.printNotes(plan.Notes)
	if !plan.Has(protect.Todo, protect.Failed) {
		c.printf("")
		c.printf("There is nothing to change.")
	}
}

func (c *cli) printProtectSteps(steps []protect.Step) {
	styles := map[protect.State]terminal.Style{
		protect.Done:    terminal.Good,
		protect.Todo:    terminal.Strong,
		protect.Pending: terminal.Caution,
		protect.Failed:  terminal.Bad,
	}
	for _, s := range steps {
		label := fmt.Sprintf("%-8s %-14s ", s.State, s.Name)
		c.printClauses(styles[s.State].Span(label), s.Detail)
		if s.DaemonJSON != nil {
			c.stdout.Command(string(s.DaemonJSON))
		}
		for _, effect := range s.Effects {
			c.stdout.Text(strings.Repeat(" ", len(label))+"- ", effect)
		}
	}
}

func (c *cli) printNotes(notes []string) {
	for _, note := range notes {
		c.printClauses(terminal.Plain.Span("note     "), note)
	}
}

// printClauses starts a line for each clause of a message, and gives a line of its own to a command at its end.
func (c *cli) printClauses(label terminal.Span, message string) {
	const beforeCommand = "run: "
	prose, command, hasCommand := strings.Cut(message, beforeCommand)
	if hasCommand {
		prose += beforeCommand
	}
	for clause := range strings.SplitAfterSeq(prose, "; ") {
		c.stdout.Paragraph(label, terminal.Plain.Span(clause))
		label = terminal.Plain.Span(strings.Repeat(" ", len(label.Text)))
	}
	if hasCommand {
		c.stdout.Command(command)
	}
}

func (c *cli) unprotectCommand() *cobra.Command {
	var opts protect.Options
	var dryRun, restart bool
	cmd := &cobra.Command{
		Use:   "unprotect",
		Short: "Take back what protect has changed",
		Long: `Take back what protect has changed, and nothing else. Edits that others have made
to daemon.json since then stay. The driver stays while networks use it, and
networks keep their subnets. Docker keeps its pools until it is restarted.`,
		Example: "  sudo safe-ipam unprotect",
		Args:    cobra.NoArgs,
		RunE: interruptible(func(cmd *cobra.Command, _ []string) error {
			c.completeOptions(cmd, &opts)
			if restart {
				opts.Restart = protect.Always
			}
			result, err := c.unprotect(cmd, opts, dryRun)
			if err != nil {
				return err
			}
			c.noteEach("", result.Notes...)
			err = report(c, result, dryRun || !result.Has(protect.Pending), func() {
				if dryRun {
					c.printProtectSteps(result.Steps)
				}
				if !result.Changed && !result.Has(protect.Todo, protect.Pending, protect.Failed) {
					c.printf("There is nothing to take back.")
				}
			})
			if result.Has(protect.Failed) && !dryRun {
				return exit(exitTrouble)
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "print the plan, and change nothing")
	cmd.Flags().BoolVar(&restart, "restart", false, "also restart Docker, even if that stops containers, and start those again")
	cmd.Flags().BoolP("yes", "y", false, "has no effect, since unprotect does not ask")
	addDaemonFlags(cmd.Flags(), &opts.Daemon)
	return c.withJSON(cmd)
}

// unprotect prints each step as it ends, unless this is a dry run.
func (c *cli) unprotect(cmd *cobra.Command, opts protect.Options, dryRun bool) (protect.Result, error) {
	if dryRun {
		return protect.PlanUnprotect(cmd.Context(), opts)
	}
	progress := c.startProgress()
	defer progress.end()
	opts.Progress = progress.say
	opts.StepEnded = func(s protect.Step) {
		if !c.json {
			progress.show(func() { c.printProtectSteps([]protect.Step{s}) })
		}
	}
	return protect.Unprotect(cmd.Context(), opts)
}
