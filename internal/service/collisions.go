package service

import (
	"net/netip"
	"slices"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/host"
	"safe-ipam/ipam"
)

// A collisionLog warns once of each collision, and says when it has cleared. The
// zero value is ready to use.
type collisionLog struct {
	// open holds the collision that each warning named.
	open map[collisionKey]ipam.Collision
}

// A link that brings several colliding routes is still one cause.
type collisionKey struct {
	subnet netip.Prefix
	link   string
}

// collisions judges networks that exist, and returns the gravest conflict of
// each with each link.
func collisions(networks []ipam.Network, snap *host.Snapshot) map[collisionKey]ipam.Collision {
	// A network tolerates what it was allowed to overlap, and not what came later.
	view := ipam.ViewOf(snap)
	view.Settings.AllowOverlap = nil
	found := map[collisionKey]ipam.Collision{}
	for _, n := range networks {
		for _, c := range slices.Backward(ipam.Judge(n, view)) {
			// A peer inside a network was there first, so it too was allowed.
			if !c.Lifted && c.Code != api.PeerShadowed || c.Code == api.PolicyCapture {
				found[collisionKey{c.Subnet, c.With.Link}] = c
			}
		}
	}
	return found
}

// update takes all the collisions that there are now.
func (l *collisionLog) update(log logrus.FieldLogger, now map[collisionKey]ipam.Collision) {
	for key, c := range now {
		switch first, known := l.open[key]; {
		case known:
			now[key] = first
		case c.Code == api.PolicyCapture:
			log.Warnf("network %s now collides with %s", c.Subnet, c.Capture())
		case c.Overlay:
			log.WithField("code", api.OverlayShadowed).Warnf("overlay %s now collides with %s, which its containers cannot reach; see 'safe-ipam doctor'", c.Subnet, c.With)
		default:
			log.Warnf("network %s now collides with %s, so one of them is unreachable; 'safe-ipam move --colliding' gives it another subnet", c.Subnet, c.With)
		}
	}
	for key, c := range l.open {
		if _, still := now[key]; !still {
			log.Infof("network %s no longer collides with %s", c.Subnet, c.With)
		}
	}
	l.open = now
}
