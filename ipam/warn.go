package ipam

import (
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/routes/host"
)

// obey is decide for a request of the engine's, on which MODE has a bearing.
func (d decider) obey(req Request) (Grant, error) {
	grant, refused := d.decide(req)
	if refused == nil || d.Settings.Mode != settings.Warn {
		return grant, refused
	}
	grant, err := d.withoutJudgement(req).decide(req)
	if err != nil && api.CodeOf(err) == api.CodeOf(refused) {
		return grant, refused // Its advice is safe.
	}
	grant.Reason, grant.Warnings, grant.WouldRefuse = "MODE is warn", nil, refused
	return grant, err
}

// withoutJudgement returns a decider that knows what the built-in driver does: the other networks, and the host's own links.
func (d decider) withoutJudgement(req Request) decider {
	snap := *d.Snapshot
	snap.Bulk, snap.Settings.Excluded, snap.Settings.Err = nil, settings.Exclusions{}, nil
	snap.Obstacles = slices.DeleteFunc(slices.Clone(snap.Obstacles), func(o host.Obstacle) bool {
		return o.Kind != host.KindInterface && o.Kind != host.KindPromised && !o.OnLink
	})
	if !req.v6 && slices.Contains(snap.Settings.Bad, settings.Pools) {
		snap.Settings.Pools = settings.Parse(nil).Pools
	}
	d.Snapshot, d.lenient = &snap, true
	return d
}

// isWithNetwork reports whether the conflict is with another of Docker's networks. To let that pass would give an address out twice.
func (c Conflict) isWithNetwork() bool {
	return c.Code == api.SubnetTaken || c.Code == api.StateLost || c.With.Container && c.With.Kind == host.KindInterface
}
