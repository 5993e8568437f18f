package agent

import (
	"context"
	"fmt"
	"strings"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/replica"
	"safe-ipam/internal/api"
	"safe-ipam/internal/audit"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/settings"
)

// An examination makes an audit now.
type examination func(context.Context) (audit.Report, error)

// An auditor audits whenever something has changed, and logs each finding when it arises and when it clears.
type auditor struct {
	*audit.Watcher
	socket  string // the driver's
	replica *replica.Replica
}

func newAuditor(socket string, copied *replica.Replica, log logrus.FieldLogger) *auditor {
	changed := func(e audit.Event) { logEvent(log, e) }
	failed := func(err error) { log.Warnf("the findings may be out of date: %v", err) }
	return &auditor{Watcher: audit.NewWatcher(changed, failed), socket: socket, replica: copied}
}

// examine makes the agent's own audit. Leaks are healed, and so are not reported.
func (a *auditor) examine(ctx context.Context, healer *reconcile.Healer, known audit.Dockerd) (audit.Report, error) {
	sources := audit.Sources{Socket: a.socket, Docker: healer.Docker, Sampled: true, Settings: a.settings, Leaks: healer.Unrepaired}
	return sources.Run(ctx, audit.Request{Dockerd: known})
}

// examineFor makes an audit for the command line.
func (a *auditor) examineFor(ctx context.Context, healer *reconcile.Healer, req audit.Request) (audit.Report, error) {
	sources := audit.Sources{Socket: a.socket, Docker: healer.Docker, Settings: a.settings, Leaks: healer.DryRun}
	return sources.Run(ctx, req)
}

// settings returns the driver's, or the replica's while the driver does not answer.
func (a *auditor) settings(ctx context.Context, driver audit.Driver) (settings.Settings, error) {
	if driver.Client == nil {
		values := a.replica.ForDriver(docker.Environment(driver.Installed))
		return a.replica.With(settings.Parse(values), a.replica.Files()), nil
	}
	record, err := driver.Client.Settings(ctx, a.replica.Files())
	return a.replica.With(driver.Status.Settings, record.Files), err
}

func logEvent(logger logrus.FieldLogger, e audit.Event) {
	log := logger.WithFields(logrus.Fields{"code": e.Code, "severity": e.Severity})
	if e.Network != "" {
		log = log.WithField("network", e.Network)
	}
	if e.File != "" {
		log = log.WithField("file", e.File)
	}
	if e.Change == audit.Cleared {
		for _, note := range e.Remains {
			log = log.WithField("note", fmt.Sprintf("[%s] %s", note.Code, note.Message))
		}
		log.Info("cleared: " + e.Message)
		return
	}
	levels := map[api.Severity]logrus.Level{api.Error: logrus.ErrorLevel, api.Warning: logrus.WarnLevel, api.Note: logrus.InfoLevel}
	// A fix may take several lines, and one with a comment could not be pasted as one.
	log.Log(levels[e.Severity], strings.TrimSuffix(e.Message, ".")+"; 'safe-ipam doctor' prints the fix")
}
