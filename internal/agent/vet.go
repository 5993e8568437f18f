package agent

import (
	"context"
	"io"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/job"
	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
)

// vet puts the guard's question to the driver. If that is off or slow, the agent's own
// reading of the host may answer first.
func (a *agent) vet(ctx context.Context, v api.Vetting) (api.Ruling, error) {
	const headStart = time.Second
	type answer struct {
		api.Ruling
		err error
	}
	ask := func(f func() (api.Ruling, error)) <-chan answer {
		answers := make(chan answer, 1)
		go func() {
			var got answer
			got.err = job.Safely(func() (err error) { got.Ruling, err = f(); return err })
			answers <- got
		}()
		return answers
	}
	driver := ask(func() (api.Ruling, error) { return control.CallContext[api.Ruling](ctx, a.driver, api.VetPath, v) })
	var own <-chan answer
	for standIn := time.NewTimer(headStart); ; {
		select {
		case got := <-driver:
			if got.err == nil {
				return got.Ruling, nil
			}
			if own == nil {
				standIn.Reset(0)
			}
		case <-standIn.C:
			own = ask(func() (api.Ruling, error) { return a.vetAlone(ctx, v) })
		case got := <-own:
			return got.Ruling, got.err
		case <-ctx.Done():
			return api.Ruling{}, ctx.Err()
		}
	}
}

// vetAlone runs the driver's decision without the driver's state.
func (a *agent) vetAlone(ctx context.Context, v api.Vetting) (api.Ruling, error) {
	values, serving := a.notes.read()
	if s := a.session.Load(); values == nil && s != nil {
		if installed, _ := s.docker.Plugins(ctx); len(installed) > 0 {
			values = installed[0].Settings
		}
	}
	log := logrus.New()
	log.SetOutput(io.Discard)
	svc := service.New(service.Config{Start: settings.Start{Values: values}}, log)

	// A project that comes back must not be refused for its own containers' traces.
	v.Pins = slices.Clone(v.Pins)
	for i, pin := range v.Pins {
		v.Pins[i].Fixed = append(slices.Clip(pin.Fixed), serving...)
		svc.Existed(slices.DeleteFunc(a.watcher.Subnets(), func(p netip.Prefix) bool { return p.String() != pin.Subnet }))
	}
	return svc.Vet(v)
}

// notes holds what the agent has learnt that a judgement without the driver needs. The zero
// value is ready to use.
type notes struct {
	mu       sync.Mutex   // guards all below
	settings settings.Raw // nil until the driver has answered
	serving  map[netip.Addr]bool
}

func (n *notes) setSettings(values settings.Raw) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.settings = values
}

func (n *notes) addServing(addrs []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.serving == nil {
		n.serving = map[netip.Addr]bool{}
	}
	for _, addr := range addrs {
		n.serving[addr] = true
	}
}

func (n *notes) read() (_ settings.Raw, serving []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.settings, slices.Collect(maps.Keys(n.serving))
}
