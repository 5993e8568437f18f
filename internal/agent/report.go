package agent

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/metrics"
)

// diagnose is doctor's audit, but for leaks: those are healed, not reported.
func (s *session) diagnose(ctx context.Context) (doctor.Report, error) {
	return doctor.Run(ctx, doctor.Options{Socket: s.Socket, Docker: s.docker, Sampled: true, Leaks: func(context.Context) ([]api.Step, error) {
		left := s.left.Load()
		return left.unmendable, left.otherEngine
	}})
}

// examine is the watcher's audit, which also shows whether the guard is in force.
func (s *session) examine(ctx context.Context) (report doctor.Report, err error) {
	audit := func() error {
		report, err = s.diagnose(ctx)
		return err
	}
	if s.guard == nil {
		err = audit()
	} else if s.guard.Witness(audit) == nil {
		s.noteGuard(s.guard.Counts().Active)
	}
	return report, err
}

func (a *agent) noteGuard(active bool) {
	switch {
	case active && !a.guarding:
		a.log.Info("the guard is in force")
	case !active && a.guarding:
		a.log.Warn("the guard is no longer in force; if that is not meant, see 'safe-ipam guard status'")
	}
	a.guarding = active
}

// audited keeps a report for the metrics, and tells the driver of the other drivers' networks.
func (s *session) audited(report doctor.Report) {
	s.audit.Store(&metrics.Audit{Time: time.Now(), Findings: report.Findings, Subnets: engine.PluginSubnets(report.Seen)})
	s.moving.notice(report)
	var foreign []api.ForeignSubnet
	for _, n := range report.Seen {
		for _, subnet := range n.Subnets {
			if n.Global {
				foreign = append(foreign, api.ForeignSubnet{Subnet: subnet.Subnet, Overlay: true})
			} else if !engine.NamesPlugin(n.IPAMDriver) && !subnet.Subnet.Addr().IsUnspecified() {
				serving := slices.DeleteFunc(subnet.Addresses(), func(addr netip.Addr) bool { return !slices.Contains(report.Resolvers, addr) })
				foreign = append(foreign, api.ForeignSubnet{Subnet: subnet.Subnet, Bridge: n.Bridge, Serving: serving})
				s.notes.addServing(serving)
			}
		}
	}
	if !s.proven.Load() {
		return
	}
	if err := s.driver.SetForeign(foreign); err != nil {
		s.log.WithError(err).Debug("the driver was not told of the engine's networks") // Its return prompts an audit.
	}
}

func (a *agent) logEvent(e doctor.Event) {
	log := a.log.WithFields(logrus.Fields{"code": e.Code, "severity": e.Severity})
	if e.Network != "" {
		log = log.WithField("network", e.Network)
	}
	if e.Change == doctor.Cleared {
		for _, note := range e.Remains {
			log = log.WithField("note", fmt.Sprintf("[%s] %s", note.Code, note.Message))
		}
		log.Info("cleared: " + e.Message)
		return
	}
	level := map[api.Severity]logrus.Level{api.Error: logrus.ErrorLevel, api.Warning: logrus.WarnLevel, api.Note: logrus.InfoLevel}[e.Severity]
	// A fix may take several lines, and one with a comment could not be pasted as one.
	log.Log(level, strings.TrimSuffix(e.Message, ".")+"; 'safe-ipam doctor' prints the fix")
}
