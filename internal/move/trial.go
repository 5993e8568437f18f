package move

import (
	"context"
	"fmt"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
)

// A trial is a network that is like the next one, but stands beside the present one. Whatever would
// keep dockerd from making the next network, or a container from joining it, shows before any harm.

func (r record) trialName() string {
	return r.name() + "-trial"
}

// An unconnectable is the error of a container that could leave its network, and would not get it back.
type unconnectable struct {
	member docker.Member
	cause  error
}

func (u unconnectable) Error() string {
	cause := u.cause.Error()
	if u.member.Needs.HostGateway && docker.LostSandboxFiles(u.cause) {
		cause = "it uses host-gateway, and has run through a restart of Docker under live-restore"
	}
	return fmt.Sprintf("container %s could not be connected again (%s), so nothing was changed; run 'docker restart %s', and this again",
		u.member.Name, cause, text.ShellWord(u.member.Name))
}

// try makes a trial of a network's successor, and removes it again.
func (r *run) try(ctx context.Context, now docker.Network, successor layout) (err error) {
	if err := r.removeTrial(ctx); err != nil {
		return err
	}
	trial := successor.Trial(r.trialName(), now)
	if trial.ID, err = r.docker.CreateNetwork(ctx, trial); err != nil {
		return err
	}
	// Once containers are off the network, they need it back at once, and a trial can no longer spare them anything.
	if now.ID == r.Network.ID && r.cut.IsZero() {
		if err := r.tryMembers(ctx, now, trial); err != nil {
			return err
		}
	}
	return r.removeTrial(ctx)
}

// tryMembers has each container of a network join the trial for a moment.
func (r *run) tryMembers(ctx context.Context, now, trial docker.Network) error {
	connected, err := r.connected(ctx, r.docker, now)
	if err != nil || len(connected) == 0 {
		return err
	}
	r.say("checking that %s can be connected", text.Count(len(connected), "container"))
	return each(r.docker.EndpointsAtOnce(), connected, func(m docker.Member) error {
		attached, err := r.docker.AttachIfUp(ctx, trial, m)
		if err != nil {
			return unconnectable{m, err}
		}
		if attached {
			// This fails for a container that has just exited, which has passed all the same. removeTrial finds any that stays.
			_ = r.docker.Detach(ctx, trial, m)
		}
		return nil
	})
}

// removeTrial removes the trial, and disconnects the containers that are still on it. Docker 20.10 may have several of one name.
func (r *run) removeTrial(ctx context.Context) error {
	all, err := r.docker.ListNetworks(ctx)
	for _, trial := range all.Named(r.trialName()) {
		connected, err := r.connected(ctx, r.docker, trial)
		if err != nil {
			return err
		}
		if err := each(1, connected, func(m docker.Member) error { return r.docker.Detach(ctx, trial, m) }); err != nil {
			return err
		}
		if err := r.docker.RemoveNetwork(ctx, trial); err != nil {
			return err
		}
	}
	return err
}

// forgetTrial removes the trial, also from the settings of each container that has exited while it was on the trial.
func (r *run) forgetTrial(ctx context.Context) error {
	if err := r.removeTrial(ctx); err != nil {
		return err
	}
	return each(1, r.Members, func(m docker.Member) error { return r.docker.Forget(ctx, r.trialName(), m) })
}
