package agent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/plugin"
)

// authorize puts the guard's question to the driver. If that is off or slow, a stand-in may answer first.
func (a *agent) authorize(ctx context.Context, req api.ForeignRequest) (api.Verdict, error) {
	const headStart = time.Second
	asked := req
	asked.Asker = api.Asker{Given: settings.Given{Lists: a.settings.missing()}, NameServers: a.driver.Asker().NameServers}
	driver := job.Go(func() (api.Verdict, error) { return plugin.Call(ctx, a.driver, api.AuthorizeMethod, asked) })
	var standIn <-chan job.Result[api.Verdict]
	for start := time.NewTimer(headStart); ; {
		select {
		case answer := <-driver:
			if answer.Err == nil {
				return answer.Value, nil
			}
			if standIn == nil {
				start.Reset(0)
			}
		case <-start.C:
			standIn = job.Go(func() (api.Verdict, error) { return a.authorizeAlone(ctx, req) })
		case answer := <-standIn:
			return answer.Value, answer.Err
		case <-ctx.Done():
			return api.Verdict{}, ctx.Err()
		}
	}
}

// driverSettings returns those that the driver would have, without asking it.
func (a *agent) driverSettings(ctx context.Context) settings.Raw {
	var installed []docker.Plugin
	if healer := a.healer.Load(); healer != nil {
		briefly, cancel := context.WithTimeout(ctx, time.Second/2)
		defer cancel()
		installed, _ = healer.Docker.Plugins(briefly)
	}
	return a.settings.ofDriver(installed)
}

// lastKnown returns those that it would have if it were one of these plugins, with its files.
func (a *agent) lastKnown(installed []docker.Plugin) settings.Settings {
	return a.files.addTo(settings.Parse(a.settings.ofDriver(installed)))
}

// authorizeAlone makes the driver's decision without the driver's state.
func (a *agent) authorizeAlone(ctx context.Context, req api.ForeignRequest) (api.Verdict, error) {
	start := settings.Start{Values: a.driverSettings(ctx)}
	// A project that comes back must not be refused for its own containers' traces.
	req.Pins = slices.Clone(req.Pins)
	for i, pin := range req.Pins {
		req.Pins[i].Fixed = append(slices.Clip(pin.Fixed), *a.serving.Load()...)
	}
	former := slices.DeleteFunc(a.watcher.Tracker.Former(), func(p netip.Prefix) bool {
		return !slices.ContainsFunc(req.Pins, func(pin api.Pin) bool { return pin.Subnet == p.String() })
	})
	return plugin.StandIn(start, a.files.get(), former...).Authorize(req)
}
