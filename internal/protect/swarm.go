package protect

import (
	"fmt"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/dockerd"
	"safe-ipam/ipam"
)

// surveySwarmPool warns of a plain 'docker swarm init' where the command would do harm. Swarm takes no pool from
// daemon.json and sees no steering route, and its pool cannot be changed afterwards.
func (s *session) surveySwarmPool() error {
	if s.report.InSwarm {
		return nil
	}
	// Swarm gives out its pool from the start, so that is where ingress and the first 255 overlays go.
	pool := docker.DefaultSwarmPool()
	pin := s.report.Seen.Where(docker.Network.IsBridge).Occupied()
	pin.Subnet = cidr.Widen(cidr.Single(pool.Addr()), 16).String()
	pin.Overlay = true
	verdicts, err := s.advisor.Check([]ipam.Pin{pin})
	if err != nil || !verdicts[0].Code.IsCollision() {
		return err
	}

	cure := "give it a --default-addr-pool that your site does not use"
	flags, verdict, err := dockerd.SwarmFlags(s.advisor)
	if verdict.Accepted {
		cure = "run: docker swarm init " + strings.Join(flags, " ")
	}
	s.notes = append(s.notes,
		fmt.Sprintf(
			"a plain 'docker swarm init' would do harm, since the start of Swarm's default pool %s %s; if you make a Swarm here, %s", pool,
			verdicts[0].Cause, cure))
	return err
}
