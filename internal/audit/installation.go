package audit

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
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/text"
)

const repairCommand = "sudo safe-ipam repair"

func (a *audit) auditInstallation(ctx context.Context, opts Options) {
	if a.status.BadSetting != "" {
		name := cmp.Or(a.status.BadNames...)
		a.found(api.BadSetting, api.Error, a.status.BadSetting+"; every new network is refused",
			append(a.set(string(name)+"="+a.status.Settings.GoodPart(name)), "# that leaves out what is bad; to keep it, add it mended at the end")...)
	}
	if a.status.BadState != "" {
		a.found(api.BadState, api.Error, a.status.BadState, repairCommand)
	}
	a.auditFiles(opts)
	a.auditPools()
	a.auditLapse()
	if a.docker == nil {
		return
	}
	a.auditPlugin()
	a.auditView()
	a.auditRoom(a.isSteered(opts), opts.Guarded)
	a.auditMoves(ctx)
	if a.plugin != nil {
		a.auditState(ctx, opts)
	}
}

// canSet reports whether the set command would work.
func (a *audit) canSet() bool {
	return a.plugin != nil && a.status.BadState == ""
}

// set returns the commands that change a setting.
func (a *audit) set(assignment string) []string {
	if a.canSet() {
		return []string{"sudo safe-ipam set " + assignment}
	}
	if len(a.installed) == 0 {
		return []string{assignment + " safe-ipam serve  # or in /etc/default/safe-ipam, and restart it"}
	}
	name := text.ShellWord(a.installed[0].Name)
	return []string{"docker plugin disable --force " + name, "docker plugin set " + name + " " + assignment, "docker plugin enable " + name}
}

func (a *audit) auditPlugin() {
	users := a.networks.Where(docker.Network.Ours).Names()
	consequence := "no network can use it"
	if len(users) > 0 {
		consequence = "no container can start on " + strings.Join(users, ", ")
	}

	running := a.plugin != nil || slices.ContainsFunc(a.installed, func(p docker.Plugin) bool { return p.Enabled })
	for _, p := range a.installed {
		name := text.ShellWord(p.Name)
		switch {
		case p.Name == docker.DriverName+":latest":
			install := "safe-ipam install"
			// One that was made here has its own name for a reference, which would lead to a stranger's.
			if p.Reference != "" && strings.TrimPrefix(p.Reference, "docker.io/library/") != p.Name {
				install = "docker plugin install --alias " + docker.PluginName + " " + text.ShellWord(p.Reference)
			}
			a.found(api.WrongAlias, api.Error,
				"the plugin is installed as safe-ipam:latest, the one name under which --ipam-driver safe-ipam fails; install it as "+docker.PluginName+", with the same settings",
				"docker plugin rm --force "+name, install, repairCommand)
		case !running:
			a.found(api.PluginOff, api.Error, fmt.Sprintf("plugin %s is disabled, so %s", p.Name, consequence), "docker plugin enable "+name)
		case p.Enabled && a.plugin == nil && !errors.Is(a.unreachable, fs.ErrPermission) && a.networks.AreHere(a.snap.Links):
			a.found(api.PluginOff, api.Error,
				fmt.Sprintf("plugin %s is enabled, but %v, so the name safe-ipam leads nowhere", p.Name, a.unreachable),
				"docker plugin disable --force "+name, "docker plugin enable "+name)
		}
	}
	if len(a.installed) == 0 && !running && len(users) > 0 && !errors.Is(a.unreachable, fs.ErrPermission) {
		a.found(api.PluginMissing, api.Error, fmt.Sprintf("safe-ipam is not installed and %v, so %s", a.unreachable, consequence),
			"safe-ipam install  # or, for the .deb's service: sudo systemctl start safe-ipam", repairCommand)
	}
}

func (a *audit) auditView() {
	info, err := a.info, a.infoErr
	if problem := info.SwarmProblem(); problem != "" {
		a.Skipped = append(a.Skipped, "the Swarm's networks: "+problem)
	}
	switch confinement := info.Confinement(); {
	case err != nil:
		a.Skipped = append(a.Skipped, fmt.Sprintf("the kind of engine: %v", err))
	case confinement != "":
		// EXCLUDE is all that can be done, so with it this is no longer a failure.
		severity := api.Warning
		if !a.settings.Excluded.Set().Empty() {
			severity = api.Note
		}
		a.found(api.HostHidden, severity,
			fmt.Sprintf("under %s the plugin does not see this host's routes, so only POOLS and EXCLUDE protect it", confinement),
			"ip route  # add what this host uses to the plugin's EXCLUDE")
	case !a.networks.AreHere(a.snap.Links):
		a.found(api.HostHidden, api.Warning,
			fmt.Sprintf("the bridges of the engine at %s are not on this host, so its networks were compared with the wrong routes", a.docker.Target.Host()),
			"safe-ipam doctor  # on the engine's own host")
	}
}

func (a *audit) auditMoves(ctx context.Context) {
	names, underWay, err := move.Unfinished(ctx, a.docker)
	if a.Unsettled = a.Unsettled || underWay; err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("unfinished moves: %v", err))
	}
	for _, name := range names {
		a.Findings = append(a.Findings, api.Finding{
			Code: api.MoveUnfinished, Severity: api.Error, Network: name,
			Message: "its move was begun and not finished, so its containers may be disconnected", Fix: []string{move.Command("", name)},
		})
	}
}

func (a *audit) auditState(ctx context.Context, opts Options) {
	if opts.Leaks == nil {
		opts.Leaks = (&reconcile.Reconciler{Plugin: a.plugin, Socket: opts.Socket, Docker: a.docker}).DryRun
	}
	steps, err := opts.Leaks(ctx)
	if errors.Is(err, reconcile.ErrOtherEngine) {
		if !slices.ContainsFunc(a.Findings, func(f api.Finding) bool { return f.Code == api.WrongAlias }) {
			a.found(api.OtherEngine, api.Warning, fmt.Sprintf("no IPAM driver of the engine at %s leads to the plugin on %s", a.docker.Target.Host(), opts.Socket),
				"docker context ls  # then point DOCKER_HOST or --socket at the right one")
		}
		return
	}
	if err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("leaks: %v", err))
	}
	report := func(action api.Action, code api.Code, severity api.Severity, message string) {
		if those := slices.DeleteFunc(slices.Clone(steps), func(s api.Step) bool { return s.Action != action }); len(those) > 0 {
			a.found(code, severity, fmt.Sprintf("%s; a repair would make %s, the first being to %s", message, text.Count(len(those), "change"), those[0]), repairCommand)
		}
	}
	report(api.Restore, api.StateLost, api.Error, "the plugin has lost records that the engine has")
	report(api.Free, api.StateLeaked, api.Warning, "the plugin holds what the engine has let go")
	for _, step := range steps {
		if a.Unsettled = a.Unsettled || step.Young; step.Doubled {
			a.foundDoubled(step)
		} else if step.Lost {
			a.errorAt(networkSubnet{EngineSubnet: api.EngineSubnet{Subnet: step.Subnet}}, api.StateLost, step.Reason, "sudo systemctl restart docker  # stops this node's containers for a moment")
		}
	}
}

// NoLeaks is a value for Options.Leaks that looks for none.
func NoLeaks(context.Context) ([]api.Step, error) { return nil, nil }

func (a *audit) foundDoubled(step api.Step) {
	for _, n := range a.networks {
		for _, s := range subnetsOf(n) {
			if s.Subnet == step.Subnet && n.Global() {
				a.errorAt(s, api.AddressDoubled, fmt.Sprintf("address %s: %s", step.Address, step.Reason),
					"docker network inspect --verbose -- "+text.ShellWord(n.Name)+"  # shows the services that have it")
			} else if s.Subnet == step.Subnet && slices.Contains(s.InUse, step.Address) {
				a.errorAt(s, api.AddressDoubled, fmt.Sprintf("address %s: %s", step.Address, step.Reason),
					"docker network inspect "+text.ShellWord(n.Name)+"  # shows the container to restart")
			}
		}
	}
}

// auditPools warns when at most a tenth of a family's usable blocks is left.
func (a *audit) auditPools() {
	for _, family := range []string{"IPv4", "IPv6"} {
		left, given, pools := new(big.Int), new(big.Int), 0
		for _, p := range a.status.Pools {
			if p.Base.Addr().Is4() == (family == "IPv4") {
				left.Add(left, p.Free).Add(left, p.Remembered)
				given.Add(given, p.Given)
				pools++
			}
		}
		if pools > 0 && a.status.BadSetting == "" && new(big.Int).Mul(left, big.NewInt(9)).Cmp(given) <= 0 {
			a.found(api.PoolNearlyFull, api.Warning,
				fmt.Sprintf("the %s pools are nearly full: %s of their blocks are given out and %s left; 'safe-ipam status' shows what fills them", family, given, left),
				a.morePools(family == "IPv6")...)
		}
	}
}
