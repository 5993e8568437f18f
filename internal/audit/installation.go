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

	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/move"
	"safe-ipam/internal/reconcile"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/repair"
)

const repairCommand = "sudo safe-ipam repair"

func (a *audit) auditInstallation(ctx context.Context) {
	if a.status.BadSetting != "" {
		name := cmp.Or(a.status.BadNames...)
		a.add(finding.BadSetting.With(a.status.BadSetting),
			append(a.set(string(name)+"="+a.status.Settings.GoodPart(name)),
				"# that leaves out what is bad; to keep it, add it mended at the end")...)
	}
	if a.status.BadState != "" {
		a.add(finding.BadState.With(a.status.BadState), repairCommand)
	}
	a.auditFiles()
	a.auditPools()
	a.auditLapse()
	if a.docker == nil {
		return
	}
	a.auditPlugin(func() bool { return a.docker.FindsDriver(ctx, docker.DriverName) })
	a.auditView()
	a.auditRoom(a.isSteered(), a.request.Guarded)
	a.auditIPv6Pools()
	a.auditMoves(ctx)
	if a.plugin != nil {
		a.auditState(ctx)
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

// auditPlugin calls findsBareName only under the one alias for which the answer is in doubt.
func (a *audit) auditPlugin(findsBareName func() bool) {
	users := a.networks.Where(docker.Network.Ours).Names()
	consequence := "no network can use it"
	if len(users) > 0 {
		consequence = "no container can start on " + strings.Join(users, ", ")
	}

	running := a.plugin != nil || slices.ContainsFunc(a.installed, func(p docker.Plugin) bool { return p.Enabled })
	for _, p := range a.installed {
		name := text.ShellWord(p.Name)
		switch {
		case p.Name == docker.DriverName+":latest" && p.Enabled:
			a.auditAlias(p, findsBareName)
		case !running:
			a.add(finding.PluginDisabled.With(p.Name, consequence), "docker plugin enable "+name)
		case p.Enabled && a.plugin == nil && !errors.Is(a.unreachable, fs.ErrPermission) && a.networks.AreHere(a.snap.Links):
			a.add(finding.PluginUnreachable.With(p.Name, a.unreachable), "docker plugin disable --force "+name,
				"docker plugin enable "+name)
		}
	}
	if len(a.installed) == 0 && !running && len(users) > 0 && !errors.Is(a.unreachable, fs.ErrPermission) {
		a.add(finding.PluginMissing.With(a.unreachable, consequence),
			"safe-ipam install  # or, for the package's service: sudo systemctl start safe-ipam", repairCommand)
	}
}

// auditAlias judges a plugin called safe-ipam:latest.
// dockerd takes the bare name to mean that plugin, and so never looks for the socket of that name, but has the driver
// only under its tagged name. Any scan of the host's plugins finds the socket, until the next restart.
func (a *audit) auditAlias(p docker.Plugin, findsBareName func() bool) {
	isNamed := func(driver string) bool {
		return slices.ContainsFunc(a.networks, func(n docker.Network) bool { return n.IPAMDriver() == driver })
	}
	if isNamed(p.Name) && !isNamed(docker.DriverName) || findsBareName() {
		a.add(finding.AliasWorks.With(),
			"# have networks name safe-ipam:latest, or install it as "+docker.PluginName+" before Docker's next restart")
		return
	}
	if isNamed(p.Name) { // Removing the plugin would leave those networks with no driver.
		a.add(finding.AliasFails.With(), "docker volume ls  # has Docker find the bare name, until its next restart")
		return
	}
	install := "safe-ipam install"
	// One that was made here has its own name for a reference, which would lead to a stranger's.
	if p.Reference != "" && strings.TrimPrefix(p.Reference, "docker.io/library/") != p.Name {
		install = "docker plugin install --alias " + docker.PluginName + " " + text.ShellWord(p.Reference)
	}
	a.add(finding.AliasFails.With(), "docker plugin rm --force "+p.Name, install, repairCommand)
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
		hasExclusions := !a.settings.Excluded.Set().Empty()
		a.add(finding.HostConfined.With(confinement).NoteIf(hasExclusions), "ip route  # add what this host uses to the plugin's EXCLUDE")
	case !a.networks.AreHere(a.snap.Links):
		a.add(finding.HostElsewhere.With(a.docker.Target.Host()), "safe-ipam doctor  # on Docker's own host")
	}
}

func (a *audit) auditMoves(ctx context.Context) {
	if !move.AnyBegun(a.listed) {
		return
	}
	names, underWay, err := move.Unfinished(ctx, a.docker)
	a.Unsettled = a.Unsettled || underWay
	if err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("unfinished moves: %v", err))
	}
	for _, name := range names {
		a.addAt(wholeNetwork(name), finding.MoveUnfinished.With(), move.Command("", name))
	}
}

func (a *audit) auditState(ctx context.Context) {
	leaks := a.sources.Leaks
	if leaks == nil {
		leaks = (&reconcile.Reconciler{Plugin: a.plugin, Socket: a.sources.Socket, Docker: a.docker}).DryRun
	}
	steps, err := leaks(ctx)
	if errors.Is(err, reconcile.ErrOtherEngine) {
		a.add(finding.OtherEngine.With(a.docker.Target.Host(), a.sources.Socket),
			"docker context ls  # then point DOCKER_HOST or --socket at the right one")
		return
	}
	if err != nil {
		a.Skipped = append(a.Skipped, fmt.Sprintf("leaks: %v", err))
	}
	stepsTo := func(action repair.Action) []repair.Step {
		return slices.DeleteFunc(slices.Clone(steps), func(s repair.Step) bool { return s.Action != action })
	}
	if lost := stepsTo(repair.Restore); len(lost) > 0 {
		a.add(finding.RecordsLost.With(text.Count(len(lost), "change"), lost[0]), repairCommand)
	}
	if leaked := stepsTo(repair.Free); len(leaked) > 0 {
		a.add(finding.RecordsLeaked.With(text.Count(len(leaked), "change"), leaked[0]), repairCommand)
	}
	for _, step := range steps {
		a.Unsettled = a.Unsettled || step.Young
		if step.Doubled {
			a.foundDoubled(step)
		} else if step.Lost {
			a.addAt(networkSubnet{NetworkSubnet: ipam.NetworkSubnet{Subnet: step.Subnet}}, finding.OverlayLost.With(step.Reason),
				"sudo systemctl restart docker  # stops this node's containers for a moment")
		}
	}
}

// NoLeaks is a value for Options.Leaks that looks for none.
func NoLeaks(context.Context) ([]repair.Step, error) { return nil, nil }

func (a *audit) foundDoubled(step repair.Step) {
	for _, n := range a.networks {
		for _, s := range subnetsOf(n) {
			if s.Subnet == step.Subnet && n.Global() {
				a.addAt(s, finding.Doubled.With(step.Address, step.Reason),
					"docker network inspect --verbose -- "+text.ShellWord(n.Name)+"  # shows the services that have it")
			} else if s.Subnet == step.Subnet && slices.Contains(s.InUse, step.Address) {
				a.addAt(s, finding.Doubled.With(step.Address, step.Reason),
					"docker network inspect "+text.ShellWord(n.Name)+"  # shows the container to restart")
			}
		}
	}
}

// auditPools warns when at most a tenth of a family's usable blocks is left.
func (a *audit) auditPools() {
	for _, family := range []string{"IPv4", "IPv6"} {
		left := new(big.Int)
		given := new(big.Int)
		pools := 0
		for _, p := range a.status.Pools {
			if p.Base.Addr().Is4() == (family == "IPv4") {
				left.Add(left, p.Free).Add(left, p.Remembered)
				given.Add(given, p.Given)
				pools++
			}
		}
		if pools > 0 && a.status.BadSetting == "" && new(big.Int).Mul(left, big.NewInt(9)).Cmp(given) <= 0 {
			a.add(finding.DriverPoolsNearlyFull.With(family, given, left), a.morePools(family == "IPv6")...)
		}
	}
}
