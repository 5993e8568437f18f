package audit

import (
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

const (
	protectCommand = "sudo safe-ipam protect --yes"
	restartFlag    = " --restart  # stops the containers for a moment; --dry-run names them"
)

// A Protection says whether a network that names neither a driver nor a subnet could cut off a range that safe-ipam would avoid.
type Protection struct {
	Protected bool `json:"protected"`
	// Exposure says how it could. If that is empty and the host is not protected, it cannot be told.
	Exposure string `json:"exposure,omitempty"`
	// Pending says what waits for a restart of Docker.
	Pending string `json:"pending,omitempty"`
	// Room is for how many more networks Docker's present pools have a block, while new ones are pending.
	Room *int `json:"room,omitempty"`
	// Protecting says that the host is meant to be protected.
	Protecting bool `json:"protecting"`
	// WarnOnly says that MODE is warn.
	WarnOnly bool `json:"warn_only,omitempty"`
}

// Healthy reports whether nothing is wrong. That a host is unprotected is wrong only if it is meant to be protected.
func (r Report) Healthy() bool {
	return !api.AnyOf(slices.DeleteFunc(slices.Clone(r.Findings), func(f api.Finding) bool { return f.Code == api.Unprotected && !r.Protecting }), api.Error, api.Warning)
}

// OwnNetworkCollides reports whether docker0 or docker_gwbridge does.
func (r Report) OwnNetworkCollides() bool {
	colliding := move.Colliding(r.Findings)
	return colliding["bridge"] != nil || colliding[host.SwarmBridge] != nil
}

// CountRoom returns for how many more networks Docker's present pools have a block, or nil if those are not known or have ample room.
func (r Report) CountRoom() *int {
	const ample = 1000
	if len(r.enginePools) == 0 {
		return nil
	}
	if blocks := r.room.Blocks(ample); blocks < ample {
		return &blocks
	}
	return nil
}

// describeRanges names the parts of dockerd's ranges, for use inside a sentence.
func describeRanges(r state.EngineRanges) string {
	var parts []string
	if len(r.Pools) > 0 {
		parts = append(parts, "the new address pools")
	}
	if len(r.Docker0) > 0 {
		parts = append(parts, "docker0's new subnet "+text.List(r.Docker0))
	}
	return strings.Join(parts, " and ")
}

// isSteered reports whether an agent keeps steering routes.
func (a *audit) isSteered(opts Options) bool {
	return opts.Steered || a.status.InForce().IsOn(settings.ProtectHost) && a.status.Agent
}

func (a *audit) auditProtection(opts Options) {
	asked := a.status.InForce().IsOn(settings.ProtectHost)
	a.Protecting, a.WarnOnly = opts.Protecting || asked, a.settings.Mode == settings.Warn
	next := opts.Next
	if next == nil && asked && a.plugin != nil { // The command that set it has told the driver.
		next = &a.status.Engine
	}
	if a.docker == nil && (!opts.Stopped || next == nil) || a.infoErr != nil || a.info.Confinement() != "" || !a.networks.AreHere(a.snap.Links) {
		return
	}
	if a.InForce.Docker0 = a.networks.Named("bridge").Prefixes(); !docker.AreDefaultPools(a.enginePools) {
		a.InForce.Pools = settings.Bases(a.enginePools)
	}
	if next != nil && a.docker != nil {
		pending := next.Less(a.InForce)
		a.Pending = describeRanges(pending)
		if len(pending.Pools) > 0 {
			a.Room = a.CountRoom()
		}
	}
	a.Exposure = a.exposure(opts.Guarded, a.isSteered(opts), next)
	if a.Protected = a.Exposure == ""; a.Protected {
		return
	}
	fix := protectCommand
	if a.WarnOnly {
		fix += " --mode enforce"
	}
	if a.Pending != "" {
		fix += restartFlag
	}
	a.found(api.Unprotected, api.Warning, a.Exposure+"; 'safe-ipam protect' ends that", fix)
}

// exposure says why the host is not protected, if it is not. Next is nil if it is not known.
func (a *audit) exposure(guarded, steered bool, next *state.EngineRanges) string {
	if a.WarnOnly {
		return "MODE is warn, so nothing is refused, steered, rescued or moved"
	}
	if a.docker != nil && a.OwnNetworkCollides() {
		return "a network that Docker makes by itself, docker0 or docker_gwbridge, collides with this host"
	}
	if guarded {
		return ""
	}
	if a.room.Exposure != "" {
		return "a new network that names no driver could cut off " + a.room.Exposure
	}
	switch {
	case a.InForce.Pools == nil && !steered:
		return "Docker has its default address pools, and could give a new network any range in 172.16.0.0/12 or 192.168.0.0/16 that lies behind this host's router"
	case next != nil && next.Pools == nil:
		return "Docker's settings give it no address pools, so from its next start it could give a new network a range that is in use"
	}
	return ""
}
