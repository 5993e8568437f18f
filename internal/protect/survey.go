package protect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/systemd"
	"safe-ipam/plugin"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// survey reads the host afresh, and changes nothing.
func (s *session) survey(ctx context.Context) error {
	if err := s.connect(ctx); err != nil {
		return err
	}
	s.wanted = s.record.Deferred.plus(s.Request)
	s.wanted.Settings[settings.ProtectHost] = "true"
	s.parts.canDefer = systemd.CanDefer()
	s.parts.deferred = systemd.IsDeferred()
	s.surveyOwnership()
	if err := s.surveyFiles(); err != nil {
		return fmt.Errorf("%w; then run this again", err)
	}
	if err := s.audit(ctx); err != nil {
		return err
	}
	s.guard.Configured = s.daemon.Guard() != ""
	if s.running() && s.parts.driver != api.HostProcess {
		var err error
		if s.parts.installation, err = install.Survey(ctx, s.engine); err != nil {
			return err
		}
	}
	s.advisor = s.driver
	if !s.driverIsReady() {
		s.advisor = plugin.StandIn(settings.Start{Values: s.values.target}, s.values.files)
	}
	if err := s.surveyRanges(ctx); err != nil {
		return err
	}
	if err := s.surveySwarmPool(); err != nil || !s.running() {
		return err
	}
	if err := s.surveyDockerd(ctx); err != nil {
		return err
	}
	if err := s.surveyMoves(ctx); err != nil {
		return err
	}
	return s.surveyRestart(ctx, s.restartReasons())
}

// surveyOwnership finds out whether daemon.json is protect's to write.
func (s *session) surveyOwnership() {
	s.config.leavesFile = s.record.LeavesFile
	if s.LeaveFile != nil {
		s.config.leavesFile = *s.LeaveFile
	}
	s.config.withheld = s.daemon.File.Unwritable()
	if s.config.leavesFile {
		s.config.withheld = "is left to its owner"
	}
}

// driverIsReady reports whether the driver that runs would choose as the one that the plan installs.
func (s *session) driverIsReady() bool {
	isDrivers := func(name settings.Name) bool { return slices.Contains(settings.Names(), name) }
	return s.driver != nil && s.parts.installation.Driver.Action != install.Replaced && s.values.unloaded() == nil &&
		!slices.ContainsFunc(s.values.unset(), isDrivers)
}

// surveyFiles fails if one is bad. Pools that were chosen without its ranges would last.
func (s *session) surveyFiles() error {
	filed, err := site.ReadSettings(settings.File, s.values.loaded.Stored.File)
	if err != nil {
		return err
	}
	s.values.applied = s.wanted.Settings.Over(filed)
	s.values.target = s.values.loaded.Stored.Filed(filed).InForce()
	maps.Copy(s.values.target, s.values.applied)
	s.values.files = settings.Files{Ranges: site.ReadRanges(s.values.target, s.values.loaded.Files.Ranges)}
	return site.Problem(s.values.files)
}

func (s *session) audit(ctx context.Context) (err error) {
	sources := audit.Sources{
		Socket:   s.Socket,
		Docker:   s.engine,
		Settings: func(context.Context, audit.Driver) (settings.Settings, error) { return s.values.judged(), nil },
		Leaks:    audit.NoLeaks,
	}
	s.report, err = sources.Run(ctx, audit.Request{Dockerd: Describe(ctx, s.daemon, !s.running())})
	return err
}

func (s *session) surveyRanges(ctx context.Context) error {
	snap, err := routes.NewTracker().Snapshot(settings.Parse(s.values.target).Policy().Query().Query)
	if err != nil {
		return err
	}
	_, givenPools := s.values.applied[settings.Pools]
	h := dockerd.Host{
		Advisor:          s.advisor,
		Addresses:        snap.Addresses,
		Networks:         s.report.Seen,
		SwarmPools:       s.report.SwarmPools,
		Version:          s.daemon.Version(ctx),
		NamesDockerRange: func() bool { return references.Find(ctx, s.engine, s.report.Seen).MayNameDockerRange() },
		Steered:          true,
		Written:          s.record.former(s.daemon.Config).Written,
		Rechoose:         givenPools,
	}
	s.config.next = s.daemon.NextRanges()
	s.config.presumesLAN = slices.ContainsFunc(snap.PresumedLAN(), host.LowerLANRange().Overlaps)
	s.config.ranges, s.config.rangesErr = s.daemon.SafeRanges(h)
	if s.config.rangesErr == nil && s.confirmed.stillHold(s.daemon, s.config.ranges, h) {
		s.config.ranges = s.confirmed.ranges
	}
	if problem := cmp.Or(s.config.ranges.Refusal, s.config.ranges.Unusable); s.config.rangesErr == nil && problem != "" {
		s.config.rangesErr = errors.New(problem)
	}
	if s.config.rangesErr == nil && len(s.config.ranges.Changes) > 0 {
		s.config.rangesErr = s.daemon.Validate(ctx, s.config.ranges.Edited)
	}
	if s.config.rangesErr == nil {
		s.surveyReferences(ctx, h)
		s.notes = append(s.notes, slices.Compact(s.config.ranges.Notes)...)
	}
	if s.config.rangesErr == nil && s.config.withheld == "" {
		s.config.next = s.daemon.With(s.config.ranges.Edited).NextRanges()
	}
	if s.running() && s.config.rangesErr == nil && !s.config.awaitsOwner() {
		s.config.pending = s.config.next.Less(s.report.InForce)
	}
	return nil
}

// stillHold reports whether the confirmed ranges can stand in for others that a later survey has chosen: the file is as
// it was, and they are safe.
func (c choices) stillHold(d dockerd.Daemon, later dockerd.Update, h dockerd.Host) bool {
	if len(c.ranges.Changes) == 0 || slices.Equal(c.ranges.Changes, later.Changes) || c.file.EditsTo(d.File) != nil {
		return false
	}
	d.Config = d.With(c.ranges.Edited)
	again, err := d.SafeRanges(h)
	return err == nil && again.Refusal == "" && len(again.Changes) == 0
}

func (s *session) surveyDockerd(ctx context.Context) (err error) {
	if s.info, err = s.engine.Info(ctx); err != nil {
		return err
	}
	if r := s.record.Restart; r != nil {
		ran, err := s.engine.Containers(ctx, r.containers())
		if err != nil {
			return err
		}
		s.restart.unstarted = r.due(ran)
	}
	if !s.wanted.Guard {
		return nil
	}
	services, err := systemd.ReadServices(ctx)
	if err != nil {
		return err
	}
	s.guard.canSupervise = install.CanSupervise(services, s.daemon)
	s.guard.damage = s.asItRuns().ReloadDamage(ctx)
	s.guard.Guard, err = install.GuardStatus(ctx, s.Daemon)
	return err
}

// surveyRestart finds out what one would cost, if there is any reason for it.
func (s *session) surveyRestart(ctx context.Context, reasons restartReasons) (err error) {
	if reasons.all() == nil {
		return nil
	}
	f := restartFacts{
		unstarted:     s.restart.unstarted,
		version:       s.daemon.Version(ctx),
		replaced:      s.daemon.IsReplaced(),
		staleSockets:  s.daemon.OwnSockets(),
		leavesRunning: s.info.LiveRestoreEnabled,
		restores:      s.daemon.IsOn(dockerd.LiveRestore) && !s.record.LiveRestore,
	}
	f.service, err = systemd.ServiceOf(ctx, s.daemon.PID)
	if err == nil && f.service.Unit == "" {
		f.supervisor, err = s.daemon.Supervisor()
	}
	if err != nil {
		return fmt.Errorf("it cannot be told what runs dockerd: %w", err)
	}
	if f.containers, err = s.engine.Running(ctx); err != nil {
		return err
	}
	f.containers = append(f.containers, s.restart.unstarted...) // They run again before any restart.
	if f.leavesRunning {
		f.mountedVolumes, err = s.engine.MountedVolumes(ctx)
	}
	s.restart = f
	return err
}

// asItRuns returns dockerd with the settings that it was started with, as far as protect has changed them.
func (s *session) asItRuns() dockerd.Daemon {
	d := s.daemon
	d.Config = s.record.readBy(d)
	return d
}
