package agent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/agent/replica"
	"safe-ipam/internal/api"
	"safe-ipam/internal/client"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/plugin"
	"safe-ipam/routes"
)

const (
	// driverHeadStart is how long the driver has to answer before a stand-in is asked too.
	driverHeadStart = time.Second
	// pluginListPatience is how long the stand-in waits for dockerd's list of plugins.
	pluginListPatience = time.Second / 2
)

// An authorizer answers the questions of the guard and of steering, with the driver or without it.
type authorizer struct {
	driver   *client.Client
	replica  *replica.Replica
	view     *view
	tracker  *routes.Tracker
	enforcer *enforcer
}

// authorize returns a ruling, which has no ranges to avoid if MODE is warn.
func (a *authorizer) authorize(ctx context.Context, req ipam.ForeignRequest) (api.Ruling, error) {
	ruling, err := a.ask(ctx, req)
	if err == nil && req.Automatic != nil {
		ruling = a.enforcer.limitSteering(ruling)
	}
	return ruling, err
}

// ask puts a question to the driver. If the driver is off or slow, a stand-in may answer first.
func (a *authorizer) ask(ctx context.Context, req ipam.ForeignRequest) (api.Ruling, error) {
	asker := a.driver.Asker()
	asker.Given = settings.Given{Lists: a.replica.Lost()}
	driver := job.Go(func() (api.Ruling, error) {
		return client.Call(ctx, a.driver, api.AuthorizeMethod, api.ForeignRequest{Asker: asker, ForeignRequest: req})
	})
	var standIn <-chan job.Result[api.Ruling]
	start := time.NewTimer(driverHeadStart)
	for {
		select {
		case answer := <-driver:
			if answer.Err == nil {
				return answer.Value, nil
			}
			if standIn == nil {
				start.Reset(0)
			}
		case <-start.C:
			standIn = job.Go(func() (api.Ruling, error) { return a.askStandIn(ctx, req) })
		case answer := <-standIn:
			return answer.Value, answer.Err
		case <-ctx.Done():
			return api.Ruling{}, ctx.Err()
		}
	}
}

// driverSettings returns the values that the driver would have, without asking the driver.
func (a *authorizer) driverSettings(ctx context.Context) settings.Raw {
	var installed []docker.Plugin
	if engine := a.view.engine(); engine != nil {
		briefly, cancel := context.WithTimeout(ctx, pluginListPatience)
		defer cancel()
		installed, _ = engine.Plugins(briefly)
	}
	return a.replica.ForDriver(docker.Environment(installed))
}

// askStandIn makes the driver's decision without the driver's state.
func (a *authorizer) askStandIn(ctx context.Context, req ipam.ForeignRequest) (api.Ruling, error) {
	start := settings.Start{Values: a.driverSettings(ctx)}

	// A project that comes back must not be refused for its own containers' traces.
	req.Pins = slices.Clone(req.Pins)
	for i, pin := range req.Pins {
		req.Pins[i].Fixed = append(slices.Clip(pin.Fixed), a.view.nameServers()...)
	}
	former := slices.DeleteFunc(a.tracker.Former(), func(p netip.Prefix) bool {
		return !slices.ContainsFunc(req.Pins, func(pin ipam.Pin) bool { return pin.Subnet == p.String() })
	})
	return plugin.StandIn(start, a.replica.Files(), former...).Authorize(api.ForeignRequest{ForeignRequest: req})
}
