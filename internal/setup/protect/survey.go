package protect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/move"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/setup"
	"safe-ipam/internal/setup/dockerd"
	"safe-ipam/internal/setup/systemd"
	"safe-ipam/internal/site"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
	"safe-ipam/plugin"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// facts are all that a plan rests on.
type facts struct {
	daemon dockerd.Daemon
	run    string // of dockerd, if it is running
	record record
	wanted Request
	report audit.Report
	notes  []string

	// applied is what is wanted, laid over the settings file. With it, the settings go from inForce to target, and the files from loaded to files.
	applied, inForce, target settings.Raw
	stored                   settings.Stored
	loaded, files            settings.Files

	install                setup.Result
	hostDriver, agentHeard bool
	canDefer, deferred     bool

	ranges    dockerd.Update
	rangesErr error
	// referenced holds the addresses that references name, and that networks may not get again from the new pools.
	referenced []netip.Addr
	// presumesLAN says that the host has a presumed LAN.
	presumesLAN bool
	// next is what dockerd takes at its next start once its file is so, and pending the part that is not in force.
	next, pending state.EngineRanges

	guard        setup.Guard
	canSupervise bool

	unit                 systemd.Unit
	dependents           []string
	damage               dockerd.Damage
	containers           int
	liveRestore, inSwarm bool
	// mounting names the plugins of others that have a propagated mount.
	mounting []string

	moves       []plannedMove
	swarmBridge swarmBridge
}

// A plannedMove is the dry run for a network that collides.
type plannedMove struct {
	move.Result
	request        move.Request
	finding        api.Finding
	carriesSession bool
}

// A swarmBridge says what keeps a docker_gwbridge that collides from being moved like any other network.
type swarmBridge int

const (
	unhindered  swarmBridge = iota
	onlyIngress             // dockerd joins that to it again only when it starts.
	inUse
)

func (f facts) running() bool { return f.run != "" }

// unset returns the wanted settings that are not in force.
func (f facts) unset() []settings.Name {
	return slices.DeleteFunc(settings.AllNames(), func(name settings.Name) bool {
		_, given := f.applied[name]
		return !given && f.target[name] == f.inForce[name] || name.Same(f.target[name], f.inForce[name])
	})
}

// unloaded says what the driver has yet to be given of the range files.
func (f facts) unloaded() (work []string) {
	changed, dropped := f.files.Unlike(f.loaded)
	for _, file := range changed {
		work = append(work, fmt.Sprintf("load %s from %s", text.Count(len(file.Ranges), "range"), file.Path))
	}
	for _, path := range dropped {
		work = append(work, "let go of the ranges of "+path)
	}
	return work
}

// A session is one run of protect or unprotect.
type session struct {
	Options
	facts
	// These are as of the last survey. The first two are nil where they cannot be reached.
	engine  *docker.Client
	driver  *plugin.Client
	advisor api.Advisor
}

func (s *session) close() {
	if s.engine != nil {
		s.engine.Close()
	}
	if s.driver != nil {
		s.driver.Close()
	}
	s.engine, s.driver = nil, nil
}

// connect finds the daemon, and reaches it and the driver if they run.
func (s *session) connect(ctx context.Context) (err error) {
	s.close()
	if os.Geteuid() != 0 {
		return errors.New("this reads and changes dockerd's settings, so run it with sudo")
	}
	if err := s.Daemon.Engine.Elsewhere(); err != nil {
		return err
	}
	s.facts = facts{}
	if err := s.findDaemon(ctx, ""); err != nil {
		return err
	}
	if s.running() {
		if s.engine, err = docker.Connect(ctx, s.daemon.Engine); err != nil {
			return fmt.Errorf("%w; see 'safe-ipam doctor'", err)
		}
	} else if target := s.daemon.Engine; !target.IsDefault() || !systemd.Booted() { // There a call would start it.
		if engine, err := docker.Connect(ctx, target); err == nil {
			engine.Close()
			return fmt.Errorf("the engine at %s is not run by root on this host, so its settings cannot be changed; run this on its host, or see 'safe-ipam install'", target.Host())
		}
	}
	if s.driver, _ = plugin.Dial(s.Socket); s.driver == nil {
		s.inForce, s.loaded = s.LastSettings()
		s.stored = settings.Stored{File: s.loaded.Settings, Set: s.inForce}
		return nil
	}
	status, err := plugin.Call(ctx, s.driver, api.SampledMethod, api.None{})
	activity, activityErr := plugin.Call(ctx, s.driver, api.ActivityMethod, api.ActivityRequest{})
	stored, loaded, storedErr := s.driver.Stored(ctx)
	s.stored, s.loaded, s.inForce, s.agentHeard, s.hostDriver = stored, loaded, status.InForce(), status.Agent, !activity.Managed
	return errors.Join(err, activityErr, storedErr)
}

// findDaemon waits for one that is starting, or that a restart is about to start. Ended names a run that does not count.
func (s *session) findDaemon(ctx context.Context, ended string) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	s.Daemon.Sole = true
	for lastSeen := time.Now(); ctx.Err() == nil; job.Sleep(ctx, 200*time.Millisecond) {
		if s.daemon, err = dockerd.Find(s.Daemon); err != nil {
			return err
		}
		if s.run = s.daemon.Run(); !s.running() {
			if next := dockerd.NextConfigs(systemd.DockerSettings(ctx)); len(next) > 0 {
				s.daemon.Config = dockerd.ReadConfig(next[0].Flags, cmp.Or(s.Daemon.ConfigFile, next[0].Path))
			}
		}
		if err := errors.Join(s.daemon.FileErr, s.daemon.CheckFile()); err != nil {
			return err
		}
		if s.record, err = readRecord(s.daemon.Config); err != nil {
			return err
		}
		if !s.running() {
			if s.record.Restart == nil || time.Since(lastSeen) > 5*time.Second {
				return nil
			}
			continue
		}
		if lastSeen = time.Now(); s.run != ended && s.serves(ctx) {
			s.Daemon = s.daemon.Search() // Whatever becomes of it, no other is taken for it.
			return nil
		}
	}
	return fmt.Errorf("dockerd has not answered for %v; its log has the reason", patience)
}

func (s *session) serves(ctx context.Context) bool {
	engine := docker.NewClient(s.daemon.Engine)
	defer engine.Close()
	return engine.Serving(ctx) && s.daemon.Running()
}

// survey reads the host afresh, and changes nothing.
func (s *session) survey(ctx context.Context) error {
	if err := s.connect(ctx); err != nil {
		return err
	}
	s.wanted = s.record.Deferred.plus(s.Request)
	s.wanted.Settings[settings.ProtectHost] = "true"
	s.canDefer, s.deferred = systemd.CanDefer(), systemd.IsDeferred()
	if err := s.surveyFiles(); err != nil {
		return fmt.Errorf("%w; then run this again", err)
	}
	if err := s.audit(ctx); err != nil {
		return err
	}
	s.guard.Configured = s.daemon.Guard() != ""
	if s.running() && !s.hostDriver {
		var err error
		if s.install, err = setup.Survey(ctx, s.engine); err != nil {
			return err
		}
	}
	if s.advisor = s.driver; !s.driverIsReady() {
		s.advisor = plugin.StandIn(settings.Start{Values: s.target}, s.files)
	}
	if err := s.surveyRanges(ctx); err != nil || !s.running() {
		return err
	}
	if err := s.surveyEngine(ctx); err != nil {
		return err
	}
	return s.surveyMoves(ctx)
}

// driverIsReady reports whether the driver that runs would choose as the one that the plan installs.
func (s *session) driverIsReady() bool {
	isDrivers := func(name settings.Name) bool { return slices.Contains(settings.Names(), name) }
	return s.driver != nil && s.install.Driver.Action != setup.Replaced && s.unloaded() == nil && !slices.ContainsFunc(s.unset(), isDrivers)
}

// surveyFiles fails if one is bad. Pools that were chosen without its ranges would last.
func (s *session) surveyFiles() error {
	filed, err := site.ReadSettings(settings.File, s.stored.File)
	if err != nil {
		return err
	}
	s.applied, s.target = s.wanted.Settings.Over(filed), s.stored.Filed(filed).InForce()
	maps.Copy(s.target, s.applied)
	s.files = settings.Files{Ranges: site.ReadRanges(s.target, s.loaded.Ranges)}
	return site.Problem(s.files)
}

func (s *session) audit(ctx context.Context) (err error) {
	opts := audit.Options{Socket: s.Socket, Docker: s.engine, Stopped: !s.running(), Leaks: audit.NoLeaks}
	if opts.Wanted = new(settings.Parse(s.target).With(s.files)); s.target == nil { // No survey has been made.
		opts.Wanted = new(settings.Parse(s.inForce).With(s.loaded))
	}
	Inform(ctx, s.daemon, &opts)
	s.report, err = audit.Run(ctx, opts)
	return err
}

func (s *session) surveyRanges(ctx context.Context) error {
	snap, err := routes.NewTracker().Snapshot(host.Query{Settings: settings.Parse(s.target)})
	if err != nil {
		return err
	}
	_, givenPools := s.applied[settings.Pools]
	h := dockerd.Host{
		Advisor: s.advisor, Addresses: snap.Addresses, Networks: s.report.Seen, SwarmPools: s.report.SwarmPools, Version: s.daemon.Version(ctx),
		NamesDockerRange: func() bool { return references.Find(ctx, s.engine, s.report.Seen).MayNameDockerRange() },
		Steered:          true, Written: s.record.former(s.daemon.Config).Written, Rechoose: givenPools,
	}
	s.next, s.presumesLAN = s.daemon.NextRanges(), slices.ContainsFunc(snap.PresumedLAN(), host.LowerLANRange().Overlaps)
	s.ranges, s.rangesErr = s.daemon.SafeRanges(h)
	if problem := cmp.Or(s.ranges.Refusal, s.ranges.Unusable); s.rangesErr == nil && problem != "" {
		s.rangesErr = errors.New(problem)
	}
	if s.rangesErr == nil {
		s.surveyReferences(ctx, h)
		next, err := s.daemon.With(s.ranges.Content)
		s.next, s.rangesErr, s.notes = next.NextRanges(), err, append(s.notes, slices.Compact(s.ranges.Notes)...)
	}
	if s.running() && s.rangesErr == nil {
		s.pending = s.next.Less(s.report.InForce)
	}
	return nil
}

func (s *session) surveyEngine(ctx context.Context) error {
	info, err := s.engine.Info(ctx)
	if err != nil {
		return err
	}
	plugins, err := s.engine.AllPlugins(ctx)
	if err != nil {
		return err
	}
	for _, p := range plugins {
		if p.Enabled && p.Config.PropagatedMount != "" && !p.IsDriver() && !docker.NamesAgent(p.Name) {
			s.mounting = append(s.mounting, p.Name)
		}
	}
	running, _, err := s.engine.Running(ctx)
	if err == nil && s.wanted.Guard {
		s.guard, err = setup.GuardStatus(ctx, s.Daemon)
		s.canSupervise = setup.CanSupervise(ctx, s.daemon)
	}
	s.containers, s.liveRestore, s.inSwarm = len(running), info.LiveRestoreEnabled, info.InSwarm()
	s.damage = s.asItRuns().ReloadDamage(ctx)
	if s.unit = systemd.UnitOf(ctx, s.daemon.PID); s.unit != "" {
		s.dependents = s.unit.Dependents(ctx)
	}
	return err
}

// asItRuns returns the daemon with the settings that it was started with, as far as protect has changed them.
func (s *session) asItRuns() dockerd.Daemon {
	d := s.daemon
	d.Config = s.record.readBy(d)
	return d
}

func (s *session) mover() *move.Mover {
	return &move.Mover{Docker: s.engine, Advisor: s.advisor, Taken: slices.Clone(s.next.Docker0), Waiting: s.Waiting}
}

func (s *session) surveyMoves(ctx context.Context) error {
	colliding, mover, ends := move.Colliding(s.report.Findings), s.mover(), sshClients()
	delete(colliding, "bridge") // Only dockerd's settings move that.
	for _, name := range slices.Sorted(maps.Keys(colliding)) {
		m := plannedMove{request: move.Request{Network: name, Leave: colliding[name], Resolvers: s.report.Resolvers, SwarmBridge: name == host.SwarmBridge, DryRun: true}}
		m.finding = s.report.Findings[slices.IndexFunc(s.report.Findings, func(f api.Finding) bool { return f.Network == name && len(move.Colliding([]api.Finding{f})) > 0 })]
		for _, n := range s.report.Seen.Named(name) {
			for _, subnet := range n.Subnets {
				m.carriesSession = m.carriesSession || slices.ContainsFunc(ends, func(end netip.Addr) bool { return slices.Contains(subnet.InUse, end) })
			}
			if m.request.SwarmBridge {
				if err := s.surveySwarmBridge(ctx, n); err != nil {
					return err
				}
			}
		}
		if !m.request.SwarmBridge || s.swarmBridge == unhindered {
			m.Result = mover.Move(ctx, m.request)
			s.moves = append(s.moves, m)
		}
	}
	return nil
}

const ingressEndpoint = "gateway_ingress-sbox"

func (s *session) surveySwarmBridge(ctx context.Context, n docker.Network) error {
	n, err := s.engine.InspectNetwork(ctx, n.ID)
	if s.inSwarm {
		s.swarmBridge = onlyIngress
	}
	for _, endpoint := range n.Containers {
		if endpoint.Name != ingressEndpoint {
			s.swarmBridge = inUse
		}
	}
	return err
}

// sshClients returns the far ends of the SSH sessions that this process runs in. sudo drops their variable, so it asks each ancestor.
func sshClients() (ends []netip.Addr) {
	for pid := os.Getpid(); pid > 0; {
		process, err := procfs.NewProc(pid)
		if err != nil {
			break
		}
		env, _ := process.Environ()
		for _, variable := range env {
			if value, found := strings.CutPrefix(variable, "SSH_CONNECTION="); found {
				client, _, _ := strings.Cut(value, " ")
				addr, _ := netip.ParseAddr(client)
				ends = append(ends, addr.Unmap())
			}
		}
		stat, _ := process.Stat()
		pid = stat.PPID
	}
	return ends
}
