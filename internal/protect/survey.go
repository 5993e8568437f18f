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
	"safe-ipam/internal/compose"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/install"
	"safe-ipam/internal/job"
	"safe-ipam/internal/move"
	"safe-ipam/internal/references"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/internal/systemd"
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

	installation           install.Result
	hostDriver, agentHeard bool
	driverIsAway           bool
	canDefer, deferred     bool

	// leavesFile says that daemon.json is its owner's to edit. Withheld says why protect does not write it, for that reason or another.
	leavesFile bool
	withheld   string

	ranges    dockerd.Update
	rangesErr error
	// referenced holds the addresses that references name, and that networks may not get again from the new pools.
	referenced []netip.Addr
	// presumesLAN says that the host has a presumed LAN.
	presumesLAN bool
	// next is what dockerd takes at its next start once its file is so, and pending the part that is not in force.
	next, pending state.EngineRanges

	guard        install.Guard
	canSupervise bool

	damage dockerd.Damage
	info   docker.Info
	// restart is known only if one is called for. Unstarted holds the containers that an unfinished one has left down.
	restart   restartFacts
	unstarted docker.Containers

	// These are for unprotect.
	networks     docker.Networks
	steeringLeft bool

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

// awaitsOwner reports whether daemon.json lacks something that only its owner can give it. A restart has to wait for that.
func (f facts) awaitsOwner() bool {
	return f.withheld != "" && (f.rangesErr != nil || len(f.ranges.Changes) > 0)
}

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
	// command is protect or unprotect.
	command string
	// confirmed holds the choices of the plan that is being carried out.
	confirmed choices
	// lastingNotes are those that no later survey would make again.
	lastingNotes []string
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
func (s *session) connect(ctx context.Context) error {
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
		if err := s.connectEngine(ctx); err != nil {
			return err
		}
	} else if target := s.daemon.Engine; !target.IsDefault() || !systemd.Booted() { // There a call would start it.
		if engine, err := docker.Connect(ctx, target); err == nil {
			engine.Close()
			return fmt.Errorf("the engine at %s is not run by root on this host, so its settings cannot be changed; run this on its host, or see 'safe-ipam install'", target.Host())
		}
	}
	if s.driver, _ = plugin.Dial(s.Socket); s.driver == nil {
		s.driverIsAway = true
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

// connectEngine reaches the run of dockerd that findDaemon has found.
func (s *session) connectEngine(ctx context.Context) (err error) {
	s.close()
	if s.engine, err = docker.Connect(ctx, s.daemon.Engine); err != nil {
		return fmt.Errorf("%w; see 'safe-ipam doctor'", err)
	}
	return nil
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
			command, err := systemd.DockerSettings(ctx)
			if err != nil {
				return err
			}
			if next := dockerd.NextConfigs(command); len(next) > 0 {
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
	s.surveyOwnership()
	if err := s.surveyFiles(); err != nil {
		return fmt.Errorf("%w; then run this again", err)
	}
	if err := s.audit(ctx); err != nil {
		return err
	}
	s.guard.Configured = s.daemon.Guard() != ""
	if s.running() && !s.hostDriver {
		var err error
		if s.installation, err = install.Survey(ctx, s.engine); err != nil {
			return err
		}
	}
	if s.advisor = s.driver; !s.driverIsReady() {
		s.advisor = plugin.StandIn(settings.Start{Values: s.target}, s.files)
	}
	if err := s.surveyRanges(ctx); err != nil {
		return err
	}
	if err := s.surveySwarmPool(); err != nil || !s.running() {
		return err
	}
	if err := s.surveyEngine(ctx); err != nil {
		return err
	}
	if err := s.surveyMoves(ctx); err != nil {
		return err
	}
	return s.surveyRestart(ctx, s.restartReasons())
}

// surveyOwnership finds out whether daemon.json is protect's to write.
func (s *session) surveyOwnership() {
	s.leavesFile = s.record.LeavesFile
	if s.LeaveFile != nil {
		s.leavesFile = *s.LeaveFile
	}
	s.withheld = s.daemon.File.Unwritable()
	if s.leavesFile {
		s.withheld = "is left to its owner"
	}
}

// driverIsReady reports whether the driver that runs would choose as the one that the plan installs.
func (s *session) driverIsReady() bool {
	isDrivers := func(name settings.Name) bool { return slices.Contains(settings.Names(), name) }
	return s.driver != nil && s.installation.Driver.Action != install.Replaced && s.unloaded() == nil && !slices.ContainsFunc(s.unset(), isDrivers)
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
	if s.rangesErr == nil && s.confirmed.stillHold(s.daemon, s.ranges, h) {
		s.ranges = s.confirmed.ranges
	}
	if problem := cmp.Or(s.ranges.Refusal, s.ranges.Unusable); s.rangesErr == nil && problem != "" {
		s.rangesErr = errors.New(problem)
	}
	if s.rangesErr == nil && len(s.ranges.Changes) > 0 {
		s.rangesErr = s.daemon.Validate(ctx, s.ranges.Edited)
	}
	if s.rangesErr == nil {
		s.surveyReferences(ctx, h)
		s.notes = append(s.notes, slices.Compact(s.ranges.Notes)...)
	}
	if s.rangesErr == nil && s.withheld == "" {
		s.next = s.daemon.With(s.ranges.Edited).NextRanges()
	}
	if s.running() && s.rangesErr == nil && !s.awaitsOwner() {
		s.pending = s.next.Less(s.report.InForce)
	}
	return nil
}

// stillHold reports whether the confirmed ranges can stand in for others that a later survey has chosen: the file is as it was, and they are safe.
func (c choices) stillHold(d dockerd.Daemon, later dockerd.Update, h dockerd.Host) bool {
	if len(c.ranges.Changes) == 0 || slices.Equal(c.ranges.Changes, later.Changes) || c.file.EditsTo(d.File) != nil {
		return false
	}
	d.Config = d.With(c.ranges.Edited)
	again, err := d.SafeRanges(h)
	return err == nil && again.Refusal == "" && len(again.Changes) == 0
}

func (s *session) surveyEngine(ctx context.Context) (err error) {
	if s.info, err = s.engine.Info(ctx); err != nil {
		return err
	}
	if r := s.record.Restart; r != nil {
		ran, err := s.engine.Containers(ctx, r.containers())
		if err != nil {
			return err
		}
		s.unstarted = r.due(ran)
	}
	if !s.wanted.Guard {
		return nil
	}
	services, err := systemd.ReadServices(ctx)
	if err != nil {
		return err
	}
	s.canSupervise, s.damage = install.CanSupervise(services, s.daemon), s.asItRuns().ReloadDamage(ctx)
	s.guard, err = install.GuardStatus(ctx, s.Daemon)
	return err
}

// surveyRestart finds out what one would cost, if there is any reason for it.
func (s *session) surveyRestart(ctx context.Context, reasons restartReasons) (err error) {
	if reasons.all() == nil {
		return nil
	}
	f := restartFacts{
		version: s.daemon.Version(ctx), replaced: s.daemon.IsReplaced(), staleSockets: s.daemon.OwnSockets(),
		leavesRunning: s.info.LiveRestoreEnabled, restores: s.daemon.IsOn(dockerd.LiveRestore) && !s.record.LiveRestore,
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
	f.containers = append(f.containers, s.unstarted...) // They run again before any restart.
	if f.leavesRunning {
		f.mountedVolumes, err = s.engine.MountedVolumes(ctx)
	}
	s.restart = f
	return err
}

// asItRuns returns the daemon with the settings that it was started with, as far as protect has changed them.
func (s *session) asItRuns() dockerd.Daemon {
	d := s.daemon
	d.Config = s.record.readBy(d)
	return d
}

func (s *session) mover() *move.Mover {
	return &move.Mover{Docker: s.engine, Advisor: s.advisor, Taken: slices.Clone(s.next.Docker0), Progress: s.Progress}
}

func (s *session) surveyMoves(ctx context.Context) error {
	colliding, mover, ends := move.Colliding(s.report.Findings), s.mover(), sshClients()
	delete(colliding, "bridge") // Only dockerd's settings move that.
	for _, name := range slices.Sorted(maps.Keys(colliding)) {
		m := plannedMove{request: move.Request{Network: name, Leave: colliding[name], Resolvers: s.report.Resolvers, SwarmBridge: name == host.SwarmBridge, DryRun: true}}
		m.finding = s.report.Findings[slices.IndexFunc(s.report.Findings, func(f api.Finding) bool { return f.Network == name && move.Collides(f) })]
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
			m.Result = compose.WithStalePins(ctx, mover.Move(ctx, m.request))
			s.moves = append(s.moves, m)
		}
	}
	return nil
}

const ingressEndpoint = "gateway_ingress-sbox"

func (s *session) surveySwarmBridge(ctx context.Context, n docker.Network) error {
	n, err := s.engine.InspectNetwork(ctx, n.ID)
	if s.info.InSwarm() {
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
