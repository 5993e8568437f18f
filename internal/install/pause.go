package install

import (
	"context"
	"fmt"
	"os"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/ipam/codes"
)

// A managed agent cannot be replaced while daemon.json names it. So where no service can take its place, an upgrade
// turns the guard off and on again, and a file beside daemon.json says meanwhile that it is meant to be on.

func unpause(d dockerd.Daemon) error {
	if !d.Paused() {
		return nil
	}
	return os.RemoveAll(d.PauseFile()) // It may have gone meanwhile.
}

// localDaemon returns dockerd's dockerd, if it is seen to run on this machine.
func (in *installer) localDaemon() (_ dockerd.Daemon, found bool) {
	d, err := dockerd.Find(dockerd.Search{Engine: in.Engine})
	return d, err == nil && d.PID != 0
}

// agentIsGuard reports whether dockerd needs the managed agent, now or at its next start.
func (in *installer) agentIsGuard(ctx context.Context) bool {
	managed := func(name string) bool { return name != "" && name != docker.HostAgentName }
	d, found := in.localDaemon()
	return found && managed(d.Guard()) || managed(docker.ProbeGuard(ctx, in.Engine).Plugin)
}

// guardIsOn reports whether any agent is the guard, or is meant to be.
func (in *installer) guardIsOn(ctx context.Context) bool {
	d, found := in.localDaemon()
	if found && (d.Paused() || d.Guard() != "") {
		return true
	}
	return !fallback.Ready() && docker.ProbeGuard(ctx, in.Engine).State == docker.Guarded
}

// mayRemoveAgent refuses while the guard is on.
func (in *installer) mayRemoveAgent(ctx context.Context) error {
	d, found := in.localDaemon()
	isPaused := found && d.Paused()
	serviceIsGuard := in.agentDeployment() == api.Service && in.guardIsOn(ctx)
	if isPaused || serviceIsGuard || in.agentIsGuard(ctx) {
		return codes.Refuse(codes.Declined,
			"the guard is on, and dockerd would not start without the agent; run 'sudo safe-ipam guard off' first")
	}
	return nil
}

// mustPause reports whether making the agent so takes turning the guard off, and refuses if
// this process cannot do that.
func (in *installer) mustPause(ctx context.Context, agent spec, renew bool) (bool, error) {
	found, err := in.find(ctx, agent.name)
	if err != nil || found.current == nil || agent.plan(found, renew) != Replaced || !in.agentIsGuard(ctx) {
		return false, err
	}
	switch d, found := in.localDaemon(); {
	case !found || os.Geteuid() != 0:
		return false, codes.Refuse(codes.Declined,
			"the guard is on, and has to be off while the agent is replaced; run this as root on Docker's host, which sees to that")
	case d.Flagged():
		return false, codes.Refuse(codes.Declined,
			"dockerd has the guard as the flag --authorization-plugin, so the agent cannot be replaced; "+
				"take that out of its command line, restart Docker, run this again, and then 'sudo safe-ipam guard on'")
	case d.ReloadDamage(ctx) != "":
		return false, codes.Refuse(codes.Declined, "the guard has to be off while the agent is replaced, and %v; "+
			"run 'sudo safe-ipam guard off', restart Docker, and run this again", d.ReloadDamage(ctx))
	}
	return true, nil
}

func (in *installer) pause(ctx context.Context) error {
	d, _ := in.localDaemon()
	err := os.WriteFile(d.PauseFile(), []byte("An upgrade has turned safe-ipam's guard off. 'sudo safe-ipam install' turns it on again.\n"),
		0o644)
	if err == nil {
		_, err = guardOff(ctx, d)
	}
	if err != nil {
		return fmt.Errorf("the guard has to be off while the agent is replaced: %w", err)
	}
	return nil
}

// resume turns the guard on again after an upgrade: this one, or one that was killed.
func (in *installer) resume(ctx context.Context, d dockerd.Daemon) *Outcome {
	outcome := &Outcome{Name: "the guard", Action: Unchanged, Problem: "that takes root; run 'sudo safe-ipam guard on'"}
	if os.Geteuid() != 0 {
		return outcome
	}
	switch g, err := in.guardOn(ctx, d, true); {
	case err != nil:
		outcome.Problem = err.Error()
	case g.Pending != "":
		outcome.Problem = "that waits for a restart of Docker, since " + g.Pending
	case g.Changed:
		outcome.Action = Enabled
		outcome.Problem = ""
	default:
		return nil
	}
	return outcome
}
