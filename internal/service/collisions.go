package service

import (
	"net/netip"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/host"
	"safe-ipam/ipam"
)

// A collisionLog warns once of each collision, and says when it has cleared. The
// zero value is ready to use.
type collisionLog struct {
	// open holds the obstacle that each warning named.
	open map[collisionKey]host.Obstacle
}

// A link that brings several colliding routes is still one cause.
type collisionKey struct {
	subnet netip.Prefix
	link   string
}

// update takes all the collisions that there are now.
func (l *collisionLog) update(log logrus.FieldLogger, collisions []ipam.Collision) {
	now := map[collisionKey]host.Obstacle{}
	for _, c := range collisions {
		key := collisionKey{c.Subnet, c.With.Link}
		first, known := l.open[key]
		if !known {
			first = c.With
			log.Warnf("network %s now collides with %s, so one of them is unreachable; the network is left as it is: create it again to move it, and see 'safe-ipam doctor'", c.Subnet, c.With)
		}
		now[key] = first
	}
	for key, with := range l.open {
		if _, still := now[key]; !still {
			log.Infof("network %s no longer collides with %s", key.subnet, with)
		}
	}
	l.open = now
}
