package protect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/systemd"
)

// A session is one run of protect or unprotect.
type session struct {
	Options
	facts
	// command is protect or unprotect.
	command string
	// confirmed holds the choices of the plan that is being carried out.
	confirmed choices
	// lastingNotes are the notes that no later survey would make again.
	lastingNotes []string
	// The connections are as of the last survey. The first two are nil where they cannot be reached.
	engine  *docker.Client
	driver  *client.Client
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

// connect finds dockerd, and reaches it and the driver if they run.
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
			return fmt.Errorf("the dockerd at %s is not run by root on this host, so its settings cannot be changed; "+
				"run this on its host, or see 'safe-ipam install'", target.Host())
		}
	}
	s.driver, _ = client.Dial(s.Socket)
	if s.driver == nil {
		s.values.loaded = s.LastSettings()
		s.values.inForce = s.values.loaded.InForce()
		return nil
	}
	return s.askDriver(ctx)
}

// askDriver reads how the driver is deployed, and its settings.
func (s *session) askDriver(ctx context.Context) error {
	status, err := client.Call(ctx, s.driver, api.SampledMethod, api.None{})
	if err != nil {
		return err
	}
	activity, err := s.driver.Activity(ctx)
	if err != nil {
		return err
	}
	s.parts.driver = activity.Deployment()
	s.parts.agentHeard = status.Agent
	s.values.inForce = status.InForce()
	s.values.loaded, err = s.driver.Settings(ctx, settings.Files{})
	return err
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
	const (
		pollInterval = 200 * time.Millisecond
		restartGap   = 5 * time.Second // How long no dockerd may run between a restart's stop and its start.
	)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	s.Daemon.Sole = true
	for lastSeen := time.Now(); ctx.Err() == nil; job.Sleep(ctx, pollInterval) {
		if s.daemon, err = dockerd.Find(s.Daemon); err != nil {
			return err
		}
		s.run = s.daemon.Run()
		if !s.running() {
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
			if s.record.Restart == nil || time.Since(lastSeen) > restartGap {
				return nil
			}
			continue
		}
		lastSeen = time.Now()
		if s.run != ended && s.serves(ctx) {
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
