package audit

import (
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/finding"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A Protection says whether a network that names neither a driver nor a subnet could cut off a range that
// safe-ipam would avoid.
type Protection struct {
	// Summary says in one sentence how the host stands.
	Summary   string `json:"summary"`
	Protected bool   `json:"protected"`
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
	// DockerDown says that dockerd is not running.
	DockerDown bool `json:"docker_down,omitempty"`
}

// Healthy reports whether nothing is wrong.
func (r Report) Healthy() bool {
	return !slices.ContainsFunc(r.Findings, r.counts)
}

// counts reports whether a finding is a failure. That a host is unprotected is one only if it is meant to be protected.
func (r Report) counts(f api.Finding) bool {
	return f.Severity != api.Note && (f.Code != codes.Unprotected || r.Protecting)
}

// summary says whether the host is protected, and all else that its owner must not miss.
func (r Report) summary() string {
	sentence, link := "This host is not protected", ", and "
	switch {
	case r.Protected:
		sentence = "This host is protected"
		link = ", but "
	case r.WarnOnly:
		sentence = "This host is not protected, since MODE is warn"
	case r.Exposure == "" && r.DockerDown:
		sentence = "It cannot be told whether this host is protected"
	case r.Exposure == "":
		sentence = "It cannot be told whether this host is protected: Docker is not seen on it"
	}
	if r.Pending != "" {
		sentence += ", and a restart of Docker is pending"
	}
	if r.Pending != "" && !r.Protected {
		link = "; "
	}
	troubles := finding.Clauses(r.Findings)
	if r.DockerDown {
		troubles = slices.Insert(troubles, 0, "Docker is not running")
	}
	if len(troubles) > 0 {
		sentence += link + text.And(troubles)
	}
	return sentence + "."
}

// ownNetworkCollision returns the finding by which docker0 or docker_gwbridge collides, if one does.
func (r Report) ownNetworkCollision() (_ api.Finding, found bool) {
	for _, f := range r.Findings {
		if isOwn := f.Network == "bridge" || f.Network == host.SwarmBridge; isOwn && move.Collides(f) {
			return f, true
		}
	}
	return api.Finding{}, false
}

// OwnNetworkCollides reports whether docker0 or docker_gwbridge does.
func (r Report) OwnNetworkCollides() bool {
	_, found := r.ownNetworkCollision()
	return found
}

// CountRoom returns for how many more networks Docker's present pools have a block, or nil if the pools are not known
// or have ample room.
func (r Report) CountRoom() *int {
	if len(r.builtInPools) == 0 {
		return nil
	}
	if blocks := r.room.Blocks(AmpleRoom); blocks < AmpleRoom {
		return &blocks
	}
	return nil
}

// describeRanges names the parts of dockerd's ranges, for use inside a sentence.
func describeRanges(r state.DockerdRanges) string {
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
func (a *audit) isSteered() bool {
	return a.request.Steered || a.status.InForce().IsOn(settings.ProtectHost) && a.status.Agent
}

func (a *audit) auditProtection() {
	asked := a.status.InForce().IsOn(settings.ProtectHost)
	a.Protecting = a.request.Protecting || asked
	a.WarnOnly = a.settings.Mode == settings.Warn
	a.DockerDown = a.request.Stopped
	next := a.request.Next
	if next == nil && asked && a.plugin != nil { // The command that set it has told the driver.
		next = &a.status.Dockerd
	}
	knowsRanges := a.docker != nil || a.request.Stopped && next != nil
	seesHost := a.infoErr == nil && a.info.Confinement() == "" && a.networks.AreHere(a.snap.Links)
	if !knowsRanges || !seesHost {
		return
	}
	a.InForce.Docker0 = a.networks.Named("bridge").Prefixes()
	if !docker.AreDefaultPools(a.builtInPools) {
		a.InForce.Pools = cidr.Bases(a.builtInPools)
	}
	if next != nil && a.docker != nil {
		pending := next.Less(a.InForce)
		a.Pending = describeRanges(pending)
		if len(pending.Pools) > 0 {
			a.Room = a.CountRoom()
		}
	}
	if next != nil && next.Pools == nil && a.isSteered() && !a.WarnOnly {
		a.auditMissingPools(a.request.WrotePools)
	}
	a.Exposure = a.exposure(a.request.Guarded, a.isSteered(), next)
	a.Protected = a.Exposure == ""
	if a.Protected {
		return
	}
	unprotected := finding.Unprotected.With(a.Exposure)
	if collision, found := a.ownNetworkCollision(); found && a.docker != nil && !a.WarnOnly {
		unprotected = finding.UnprotectedByOwnNetwork.With(collision.Network)
		unprotected.Network = collision.Network
		unprotected.Subnet = collision.Subnet
	}
	a.add(unprotected, a.protectCommand(a.Pending != ""))
}

// auditMissingPools says that only steering protects the host, since daemon.json has no pools.
// Their absence is a fault if the file had them.
func (a *audit) auditMissingPools(written bool) {
	if written || a.InForce.Pools != nil {
		a.add(finding.PoolsGone.With(), a.protectCommand(WithoutRestart)+"  # if another program writes that file, add --no-daemon-config")
		return
	}
	a.add(finding.PoolsNotSet.With(), a.protectCommand(WithoutRestart)+"  # writes them, or prints them for the file's owner")
}

// exposure says why the host is not protected, if it is not. Next is nil if it is not known.
func (a *audit) exposure(guarded, steered bool, next *state.DockerdRanges) string {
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
		return "Docker has its default address pools, and could give a new network any range in 172.16.0.0/12 or 192.168.0.0/16 that " +
			"lies behind this host's router"
	case next != nil && next.Pools == nil && !steered:
		return "Docker's settings give it no address pools, so from its next start it could give a new network a range that is in use"
	}
	return ""
}
