package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/systemd"
	"safe-ipam/internal/systemd/fallback"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

const (
	guardOn  = "sudo safe-ipam guard on"
	guardOff = "sudo safe-ipam guard off"

	restartDocker = "sudo systemctl restart docker  # stops every container for a moment, unless live-restore is on"
)

// AddDaemon adds what dockerd's process and its daemon.json show: whether the guard is in force,
// and whether the next start would work. It is no part of Run, because a plugin can see neither.
func (r *Report) AddDaemon(ctx context.Context, d dockerd.Daemon) {
	a := &audit{Report: *r}
	if errors.Is(d.FileErr, fs.ErrPermission) {
		a.Skipped = append(a.Skipped, fmt.Sprintf("the guard, and dockerd's next start: %v", d.FileErr))
	} else if a.auditGuard(ctx, d) {
		a.auditNextStart(ctx, d)
	}
	*r = a.finished()
}

// auditGuard reports whether there is any point in asking dockerd more.
func (a *audit) auditGuard(ctx context.Context, d dockerd.Daemon) bool {
	if d.Guard() == "" {
		if d.Paused() {
			a.add(finding.GuardPaused.With(), "sudo safe-ipam install")
		}
		return true
	}
	switch p := docker.ProbeGuard(ctx, d.Engine); {
	case p.State == docker.Blocked:
		a.add(finding.GuardBlocks.With(p.Err), guardOff)
		return false
	case p.State == docker.Unknown && d.PID == 0 && !fallback.Ready():
		a.add(finding.StartNeedsGuard.With(d.Path), guardOff, "sudo systemctl restart docker")
	case p.State == docker.Unguarded && fallback.Lapsing() && !d.Flags.Wrapped():
		a.add(finding.GuardAway.With(), guardOn)
	case p.State == docker.Unguarded && fallback.Lapsing():
		a.add(finding.GuardAwayUnderWrap.With())
	case p.State == docker.Unguarded && !d.Flagged() && os.Geteuid() == 0 && d.ReloadDamage(ctx) != "":
		a.add(finding.GuardWaits.With(d.Path, d.ReloadDamage(ctx)), restartDocker)
	case p.State == docker.Guarded && (p.Plugin != docker.HostAgentName || !fallback.Ready()) && a.runsUnderSystemd(ctx, d):
		a.add(finding.GuardUnsupervised.With(), guardOn)
	case p.State == docker.Unguarded && d.Flagged():
		a.add(finding.GuardDropped.With(), "sudo systemctl restart docker  # or its container")
	case p.State == docker.Unguarded:
		a.add(finding.GuardBypassed.With(d.Path), guardOn)
	}
	return true
}

// runsUnderSystemd reports whether dockerd is known to be docker.service's.
func (a *audit) runsUnderSystemd(ctx context.Context, d dockerd.Daemon) bool {
	services, err := systemd.ReadServices(ctx)
	if err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("whether the guard could be made to fail open: %v", err))
	}
	return services.RunsDocker(d.PID)
}

// auditLapse notes for a day that the guard has failed open.
func (a *audit) auditLapse() {
	const notedFor = 24 * time.Hour
	if last := fallback.LastLapse(); time.Since(last) < notedFor {
		a.add(finding.GuardLapsed.With(last.UTC().Format(time.DateTime + " MST")))
	}
}

func (a *audit) auditNextStart(ctx context.Context, d dockerd.Daemon) {
	const patience = 10 * time.Second // for dockerd's check of its own settings
	stops := func(cause string, fix ...string) {
		a.add(finding.StartFails.With(cause), fix...)
	}
	edit := "sudoedit " + text.ShellWord(d.Path)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	switch fault := cmp.Or(d.FileErr, d.RangeFault()); {
	case fault != nil:
		stops(fault.Error(), edit)
	case d.Flagged() && d.File.Has(string(dockerd.Authorizers)):
		stops(fmt.Sprintf("%s sets %s, which it has as a flag too; keep only one", d.Path, dockerd.Authorizers), edit)
	default:
		if objection := d.Objection(ctx); objection != "" {
			stops(objection, edit)
		}
	}
	a.auditNextDocker0(d)
	if d.PID == 0 || len(d.Values(dockerd.Authorizers)) == 0 {
		return
	}
	engine, err := docker.Connect(ctx, d.Engine)
	if err != nil {
		return // The audit has said so.
	}
	defer engine.Close()
	plugins, err := engine.AllPlugins(ctx)
	for _, name := range d.Unloadable(plugins) {
		cause := fmt.Sprintf("it has the authorization plugin %s, which is missing or disabled", text.Quote(name))
		switch {
		case err != nil:
		case name == docker.AgentName:
			stops(cause, "safe-ipam install  # or, to do without the guard: "+guardOff)
		case docker.NamesAgent(name):
			stops(cause, guardOff)
		default:
			stops(cause, edit+"  # or enable that plugin")
		}
	}
}

func (a *audit) auditNextDocker0(d dockerd.Daemon) {
	docker0 := d.NextRanges().Docker0
	for _, n := range a.Seen.Where(func(n docker.Network) bool { return n.IsBridge() && n.Name != "bridge" }) {
		for _, s := range subnetsOf(n) {
			if i := slices.IndexFunc(docker0, s.Subnet.Overlaps); i >= 0 {
				a.addAt(s, finding.Docker0Taken.With(s.Subnet, docker0[i], d.Path), a.cure(s, ipam.Conflict{})...)
			}
		}
	}
}

// WouldRefuse returns the findings for which the guard would refuse a network's subnet, if it
// were pinned again.
func (r Report) WouldRefuse() (refused []api.Finding) {
	for _, n := range r.Seen.Where(func(n docker.Network) bool { return n.Name != "bridge" }) { // dockerd makes that one itself.
		for _, pin := range n.ForeignPins() {
			if i := slices.IndexFunc(r.Findings, func(f api.Finding) bool {
				return f.Network == n.Name && f.Subnet == pin.Subnet && f.Severity != api.Note && !f.Unproven &&
					slices.Contains(codes.Refusals(), f.Code)
			}); i >= 0 {
				refused = append(refused, r.Findings[i])
				refused[len(refused)-1].Fix = nil
			}
		}
	}
	return refused
}
