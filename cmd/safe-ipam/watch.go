package main

import (
	"context"
	"encoding/json"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/doctor"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/job"
	"safe-ipam/internal/repair"
)

// watch is doctor --watch.
func (c *cli) watch(ctx context.Context, opts doctor.Options) {
	watcher := doctor.NewWatcher(c.printEvent, func(err error) { c.notef("the findings may be out of date: %v", err) })
	go c.followPlugin(ctx, watcher.Kick)
	said := map[string]bool{}
	engine.Attendant{
		Changed: watcher.Kick,
		Lost:    func(err error) { c.notef("waiting for Docker: %v", err) },
		Session: func(ctx context.Context, docker *engine.Engine) {
			opts.Docker, opts.Leaks = docker, doctor.DryRepair(&repair.Repairer{Plugin: control.New(c.socket), Socket: c.socket, Docker: docker})
			watcher.Run(ctx, func(ctx context.Context) (doctor.Report, error) { return c.audit(ctx, opts) }, func(result doctor.Report) {
				for _, what := range result.Skipped {
					if !said[what] {
						said[what] = true
						c.notef("could not examine %s", what)
					}
				}
			})
		},
	}.Attend(ctx, c.engine)
}

// followPlugin calls changed when the plugin has news that could bear on a finding.
func (c *cli) followPlugin(ctx context.Context, changed func()) {
	for last := (api.Mark{}); ctx.Err() == nil; {
		var pulse api.Pulse
		if client, err := c.dial(); err == nil {
			pulse, _ = client.NextPulse(ctx, api.PulseRequest{After: last}) // None is news too.
			client.Close()
		} else {
			job.Sleep(ctx, time.Second)
		}
		if pulse.Mark != last {
			changed()
		}
		last = pulse.Mark
	}
}

func (c *cli) printEvent(e doctor.Event) {
	if c.json {
		encoder := json.NewEncoder(c.stdout)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(e)
		return
	}
	at := e.Time.Format(time.TimeOnly) + " "
	if e.Change == doctor.Raised {
		c.printFinding(at, e.Finding)
		return
	}
	c.printf("%scleared [%s]: %s%s", at, e.Code, place("", e.Network), e.Message)
	for _, note := range e.Remains {
		c.printf("    a note remains [%s]: %s", note.Code, note.Message)
	}
}
