package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/repair"
	"safe-ipam/internal/text"
)

const repairCommand = "sudo safe-ipam repair"

func (e *exam) auditInstallation(ctx context.Context, socket string) {
	if e.status.BadSetting != "" {
		name, _, _ := strings.Cut(strings.TrimPrefix(e.status.BadSetting, "bad setting "), ":")
		e.found(api.BadSetting, api.Error, e.status.BadSetting+"; every new network is refused", e.set(name+"=...")...)
	}
	if e.status.BadState != "" {
		e.found(api.BadState, api.Error, e.status.BadState, repairCommand)
	}
	e.auditPools()
	if e.docker == nil {
		return
	}
	e.auditPlugin()
	e.auditView(ctx)
	if e.plugin != nil {
		e.auditState(ctx, socket)
	}
}

// set returns the commands that change a setting.
func (e *exam) set(assignment string) []string {
	if len(e.installed) == 0 {
		return []string{assignment + " safe-ipam serve  # or in /etc/default/safe-ipam, and restart it"}
	}
	name := shellWord(e.installed[0].Name)
	return []string{"docker plugin disable --force " + name, "docker plugin set " + name + " " + assignment, "docker plugin enable " + name}
}

func (e *exam) auditPlugin() {
	var users []string
	for _, n := range e.networks {
		if engine.NamesPlugin(n.IPAMDriver) {
			users = append(users, n.Name)
		}
	}
	consequence := "no network can use it"
	if len(users) > 0 {
		consequence = "no container can start on " + strings.Join(users, ", ")
	}

	running := e.plugin != nil || slices.ContainsFunc(e.installed, func(p engine.Plugin) bool { return p.Enabled })
	for _, p := range e.installed {
		name := shellWord(p.Name)
		switch {
		case p.Name == engine.DriverName+":latest":
			e.found(api.WrongAlias, api.Error,
				"the plugin is installed as safe-ipam:latest, the one name under which --ipam-driver safe-ipam fails; install it as "+engine.PluginName,
				"docker plugin rm --force "+name,
				"docker plugin install --alias "+engine.PluginName+" "+shellWord(cmp.Or(p.Reference, "REGISTRY/safe-ipam:TAG"))+"  # or: make install",
				repairCommand)
		case !running:
			e.found(api.PluginOff, api.Error, fmt.Sprintf("plugin %s is disabled, so %s", p.Name, consequence), "docker plugin enable "+name)
		case p.Enabled && e.plugin == nil && !errors.Is(e.unreachable, fs.ErrPermission) && e.onThisHost():
			e.found(api.PluginOff, api.Error,
				fmt.Sprintf("plugin %s is enabled, but %v, so the name safe-ipam leads nowhere", p.Name, e.unreachable),
				"docker plugin disable --force "+name, "docker plugin enable "+name)
		}
	}
	if len(e.installed) == 0 && !running && len(users) > 0 && !errors.Is(e.unreachable, fs.ErrPermission) {
		e.found(api.PluginMissing, api.Error, fmt.Sprintf("safe-ipam is not installed and %v, so %s", e.unreachable, consequence),
			"make install  # in safe-ipam's source; or: sudo systemctl start safe-ipam", repairCommand)
	}
}

// onThisHost reports whether the engine's bridges are here. One may come or go
// during the exam, so it takes more than half of them to say no.
func (e *exam) onThisHost() bool {
	here := 0
	for _, n := range e.networks {
		if e.links[n.Bridge] {
			here++
		} else if n.Bridge != "" {
			here--
		}
	}
	return here >= 0
}

func (e *exam) auditView(ctx context.Context) {
	confinement, err := e.docker.Confinement(ctx)
	switch {
	case err != nil:
		e.Skipped = append(e.Skipped, fmt.Sprintf("the kind of engine: %v", err))
	case confinement != "":
		// EXCLUDE is all that can be done, so with it this is no longer a failure.
		severity := api.Warning
		if len(e.settings.Exclude) > 0 {
			severity = api.Note
		}
		e.found(api.HostHidden, severity,
			fmt.Sprintf("under %s the plugin does not see this host's routes, so only POOLS and EXCLUDE protect it", confinement), e.set("EXCLUDE=...")...)
	case !e.onThisHost():
		e.found(api.HostHidden, api.Warning,
			fmt.Sprintf("the bridges of the engine at %s are not on this host, so its networks were compared with the wrong routes", e.docker.Host()),
			"safe-ipam doctor  # on the engine's own host")
	}
}

func (e *exam) auditState(ctx context.Context, socket string) {
	steps, err := repair.Run(ctx, e.plugin, socket, e.docker, true)
	if errors.Is(err, repair.ErrOtherEngine) {
		if !slices.ContainsFunc(e.Findings, func(f api.Finding) bool { return f.Code == api.WrongAlias }) {
			e.found(api.OtherEngine, api.Warning, fmt.Sprintf("no IPAM driver of the engine at %s leads to the plugin on %s", e.docker.Host(), socket),
				"docker context ls  # then point DOCKER_HOST or --socket at the right one")
		}
		return
	}
	if err != nil {
		e.Skipped = append(e.Skipped, fmt.Sprintf("leaks: %v", err))
	}
	report := func(action api.Action, code api.Code, severity api.Severity, message string) {
		if those := slices.DeleteFunc(slices.Clone(steps), func(s api.Step) bool { return s.Action != action }); len(those) > 0 {
			e.found(code, severity, fmt.Sprintf("%s; a repair would make %s, the first being to %s", message, text.Count(len(those), "change"), those[0]), repairCommand)
		}
	}
	report(api.Restore, api.StateLost, api.Error, "the plugin has lost records that the engine has")
	report(api.Free, api.StateLeaked, api.Warning, "the plugin holds what the engine has let go")
}

// auditPools warns when at most a tenth of a family's usable blocks is left.
func (e *exam) auditPools() {
	for _, family := range []string{"IPv4", "IPv6"} {
		left, given, pools := new(big.Int), new(big.Int), 0
		for _, p := range e.status.Pools {
			if p.Base.Addr().Is4() == (family == "IPv4") {
				left.Add(left, p.Free).Add(left, p.Remembered)
				given.Add(given, p.Given)
				pools++
			}
		}
		if pools > 0 && e.status.BadSetting == "" && new(big.Int).Mul(left, big.NewInt(9)).Cmp(given) <= 0 {
			e.found(api.PoolNearlyFull, api.Warning,
				fmt.Sprintf("the %s pools are nearly full: %s of their blocks are given out and %s left; 'safe-ipam status' shows what fills them", family, given, left),
				append([]string{"docker network prune  # or add a range:"}, e.set("POOLS=...")...)...)
		}
	}
}
