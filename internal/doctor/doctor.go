// Package doctor audits Docker's networks, and the installation, against the
// host as it is now.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"regexp"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/control"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/host"
	"safe-ipam/internal/settings"
	"safe-ipam/routes"
)

// Options say what to examine.
type Options struct {
	Socket string
	Engine engine.Target
	// Settings apply where no plugin has any.
	Settings settings.Settings
	// Probe names a network to make a connection from.
	Probe string
}

// A Report is the outcome of an examination.
type Report struct {
	Networks int           `json:"networks_checked"`
	Findings []api.Finding `json:"findings"`
	// Probe describes a probe that succeeded.
	Probe string `json:"probe,omitempty"`
	// Skipped says what could not be examined, and why.
	Skipped []string `json:"skipped"`
	// Complete is false if the engine or the probe was among that.
	Complete bool `json:"complete"`
}

// An exam holds all that is known, and what has been found.
type exam struct {
	Report
	settings settings.Settings

	docker    *engine.Engine // nil if it cannot be reached
	networks  []engine.Network
	installed []engine.Plugin

	plugin      *control.Client // nil if it cannot be reached
	unreachable error
	status      api.Status

	snap  *host.Snapshot
	links map[string]bool
}

// Run examines the host. It does what it can without root, Docker or the plugin.
func Run(ctx context.Context, opts Options) (Report, error) {
	e := &exam{Report: Report{Findings: []api.Finding{}, Skipped: []string{}, Complete: true}, settings: opts.Settings}
	if err := e.askEngine(ctx, opts.Engine); err != nil {
		e.Skipped, e.Complete = append(e.Skipped, fmt.Sprintf("Docker's networks, apart from their bridges: %v", err)), false
		if e.networks, err = bridgesAsNetworks(); err != nil {
			return Report{}, err
		}
	} else {
		defer e.docker.Close()
	}
	e.askPlugin(opts.Socket)
	if err := e.readHost(); err != nil {
		return Report{}, err
	}

	e.auditNetworks()
	e.auditInstallation(ctx, opts.Socket)
	if opts.Probe != "" {
		if err := e.probe(ctx, opts.Probe); err != nil {
			e.Skipped, e.Complete = append(e.Skipped, fmt.Sprintf("the probe: %v", err)), false
		}
	}
	if ctx.Err() != nil {
		return Report{}, errors.New("interrupted")
	}
	order := []api.Severity{api.Error, api.Warning, api.Note}
	slices.SortStableFunc(e.Findings, func(a, b api.Finding) int {
		return slices.Index(order, a.Severity) - slices.Index(order, b.Severity)
	})
	return e.Report, nil
}

func (e *exam) askEngine(ctx context.Context, target engine.Target) error {
	docker, err := engine.Connect(ctx, target)
	if err != nil {
		return err
	}
	if e.networks, err = docker.Networks(ctx); err == nil {
		e.installed, err = docker.Plugins(ctx)
	}
	if err != nil {
		docker.Close()
		return err
	}
	e.docker = docker
	return nil
}

// bridgesAsNetworks stands in for the engine's list.
func bridgesAsNetworks() ([]engine.Network, error) {
	snap, err := routes.ReadAssuming(nil, host.Focus{}, host.NewHistory())
	if err != nil {
		return nil, err
	}
	var networks []engine.Network
	for _, a := range snap.Addresses {
		if !a.Container || a.Addr.IsLinkLocalUnicast() {
			continue
		}
		// The docker command takes the start of an id, which is in the bridge's name.
		name := strings.NewReplacer("br-", "", "docker0", "bridge").Replace(a.Link)
		networks = append(networks, engine.Network{
			Name: name, Driver: "bridge", Bridge: a.Link,
			Subnets: []api.EngineSubnet{{Subnet: a.Subnet, Gateway: a.Addr}},
		})
	}
	return networks, nil
}

// askPlugin takes the plugin's settings from the plugin, or else from the engine.
func (e *exam) askPlugin(socket string) {
	if e.plugin, e.unreachable = control.Dial(socket); e.unreachable == nil {
		e.status, e.unreachable = e.plugin.Status()
	}
	theirs := e.status.Settings
	if e.unreachable != nil {
		e.plugin = nil
		if len(e.installed) > 0 || errors.Is(e.unreachable, fs.ErrPermission) {
			e.Skipped = append(e.Skipped, fmt.Sprintf("the plugin's state, pools and memory: %v", e.unreachable))
		}
		if len(e.installed) > 0 {
			s := settings.Parse(e.installed[0].Settings)
			if theirs = (api.Settings{Exclude: s.Exclude, IgnoreRoutes: s.IgnoreRoutes, AllowOverlap: s.AllowOverlap}); s.Err != nil {
				e.status.BadSetting = s.Err.Error()
			}
		}
	}
	e.settings.Exclude = slices.Concat(e.settings.Exclude, theirs.Exclude)
	e.settings.IgnoreRoutes = slices.Concat(e.settings.IgnoreRoutes, theirs.IgnoreRoutes)
	e.settings.AllowOverlap = slices.Concat(e.settings.AllowOverlap, theirs.AllowOverlap)
}

func (e *exam) readHost() (err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return fmt.Errorf("cannot read the host's interfaces: %w", err)
	}
	e.links = map[string]bool{}
	for _, i := range interfaces {
		e.links[i.Name] = true
	}
	if e.snap, err = routes.ReadAssuming(nil, host.Focus{}, host.NewHistory()); err != nil {
		return err
	}
	focus := host.Focus{Ignore: e.settings.IgnoreRoutes}
	for _, n := range e.networks {
		for i := range n.Subnets {
			n.Subnets[i] = n.Subnets[i].Completed(e.snap.Addresses)
			focus.Subnets = append(focus.Subnets, n.Subnets[i].Subnet)
		}
	}
	if e.snap, err = routes.Read(focus, host.NewHistory()); err != nil {
		return err
	}
	e.Skipped = append(e.Skipped, e.snap.Skipped...)
	return nil
}

func (e *exam) found(code api.Code, severity api.Severity, message string, fix ...string) {
	e.Findings = append(e.Findings, api.Finding{Code: code, Severity: severity, Message: message, Fix: fix})
}

func (e *exam) foundAt(s site, code api.Code, severity api.Severity, message string, fix ...string) {
	e.Findings = append(e.Findings, api.Finding{Code: code, Severity: severity, Network: s.Network, Subnet: s.Subnet, Message: message, Fix: fix})
}

// shellWord quotes a name for a command that someone will paste.
func shellWord(s string) string {
	if regexp.MustCompile(`^\w[\w.:/@-]*$`).MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
