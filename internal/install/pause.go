package install

import (
	"context"
	"fmt"
	"os"

	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/engine"
)

// The agent cannot be replaced while daemon.json names it. So an upgrade turns the guard off
// and on again, and a file beside daemon.json says meanwhile that it is meant to be on.

// localDaemon returns the engine's dockerd, if that is seen to run on this machine.
func (in *installer) localDaemon() (_ dockerd.Daemon, found bool) {
	d, err := dockerd.Find(dockerd.Search{Engine: in.Engine})
	return d, err == nil && d.PID != 0
}

// agentIsGuard reports whether dockerd needs the managed agent, now or at its next start.
func (in *installer) agentIsGuard(ctx context.Context) bool {
	managed := func(name string) bool { return name != "" && name != engine.HostAgentName }
	d, found := in.localDaemon()
	return found && managed(d.Guard()) || managed(probe(ctx, in.Engine).Plugin)
}

// mayRemoveAgent refuses while the guard is on.
func (in *installer) mayRemoveAgent(ctx context.Context) error {
	if d, found := in.localDaemon(); found && d.Paused() || in.agentIsGuard(ctx) {
		return Refusal("the guard is on, and dockerd would not start without the agent; run 'sudo safe-ipam guard off' first")
	}
	return nil
}

// mustPause reports whether making the agent so takes turning the guard off, and refuses if
// this process cannot do that.
func (in *installer) mustPause(ctx context.Context, agent part, renew bool) (bool, error) {
	if in.NoAgent {
		return false, in.mayRemoveAgent(ctx)
	}
	current, _, err := in.find(ctx, agent.name)
	if err != nil || current == nil || !renew && agent.isBuildOf(*current) || !in.agentIsGuard(ctx) {
		return false, err
	}
	switch d, found := in.localDaemon(); {
	case !found || os.Geteuid() != 0:
		return false, Refusal("the guard is on, and has to be off while the agent is replaced; run this as root on the engine's host, which sees to that")
	case d.Flagged():
		return false, Refusal("dockerd has the guard as the flag --authorization-plugin, so the agent cannot be replaced; " +
			"take that out of its command line, restart Docker, run this again, and then 'sudo safe-ipam guard on'")
	}
	return true, nil
}

func (in *installer) pause(ctx context.Context) error {
	d, _ := in.localDaemon()
	err := os.WriteFile(d.PauseFile(), []byte("An upgrade has turned safe-ipam's guard off. 'sudo safe-ipam install' turns it on again.\n"), 0o644)
	if err == nil {
		_, err = guardOff(ctx, d)
	}
	if err != nil {
		return fmt.Errorf("the guard has to be off while the agent is replaced: %w", err)
	}
	return nil
}

// resume turns the guard on if an upgrade has turned it off, this one or one that was killed.
func (in *installer) resume(ctx context.Context, r *Result) {
	d, found := in.localDaemon()
	if !found || !d.Paused() {
		return
	}
	r.Guard = &Outcome{Name: "the guard", Action: Enabled}
	if os.Geteuid() != 0 {
		r.Guard.Action, r.Guard.Problem = Unchanged, "that takes root; run 'sudo safe-ipam guard on'"
	} else if _, err := in.guardOn(ctx, d); err != nil {
		r.Guard.Action, r.Guard.Problem = Unchanged, err.Error()
	}
}
