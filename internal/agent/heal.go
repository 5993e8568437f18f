package agent

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"safe-ipam/internal/api"
	"safe-ipam/internal/engine"
	"safe-ipam/internal/repair"
	"safe-ipam/ipam"
)

// A session is the agent's work on one run of the engine.
type session struct {
	*agent
	docker   *engine.Engine
	repairer *repair.Repairer
	left     atomic.Pointer[leftover]
	tried    map[string]occasion // by container; the healing job's own
	nudged   chance              // and so is this
}

// A leftover is what the last repair could not mend, for the audit to report.
type leftover struct {
	unmendable  []api.Step
	otherEngine error
}

func (s *session) heal(ctx context.Context) error {
	steps, err := s.repairer.Run(ctx, false)
	if errors.Is(err, repair.ErrOtherEngine) {
		s.leave(leftover{otherEngine: err})
		return nil
	}
	if err != nil {
		return err
	}
	if slices.ContainsFunc(steps, func(step api.Step) bool { return step.Young }) {
		s.healing.KickAfter(api.Grace / 2)
	}
	mended := slices.ContainsFunc(steps, api.Step.Changes)
	s.leave(leftover{unmendable: slices.DeleteFunc(steps, func(step api.Step) bool { return !step.Unmendable() })})
	if mended {
		s.watcher.Kick()
	}
	unnudged := s.nudge(ctx)
	if !s.suspicious.Swap(false) && !mended {
		return unnudged
	}
	if err = s.revive(ctx); err != nil {
		s.suspicious.Store(true)
	}
	return errors.Join(err, unnudged)
}

func (s *session) leave(now leftover) {
	if last := s.left.Swap(&now); !slices.Equal(last.unmendable, now.unmendable) || (last.otherEngine == nil) != (now.otherEngine == nil) {
		s.watcher.Kick()
	}
}

// An occasion is a reason to try a start. Each container gets one try for each, since
// a failed start would otherwise prompt the next.
type occasion struct {
	instance string
	repairs  uint64
}

// revive starts the containers that are down only because of the driver. It goes by the
// engine's records and the driver's, so it does not matter who made the repair.
func (s *session) revive(ctx context.Context) error {
	pulse, err := s.driver.Pulse(api.PulseRequest{})
	if err != nil {
		return err
	}
	stranded, err := s.docker.Stranded(ctx, s.repairer.Networks())
	if err != nil {
		return err
	}
	now := occasion{pulse.Instance, pulse.Repairs}
	for _, c := range stranded {
		if s.tried[c.ID] == now || !cured(c, pulse, time.Now()) {
			continue
		}
		failure := s.start(ctx, c)
		if err = errors.Join(err, failure); failure == nil {
			s.tried[c.ID] = now
		}
	}
	return err
}

// start starts a container, and those that could not start for want of its network.
// A refusal by the driver is no failure, for another try would change nothing.
func (s *session) start(ctx context.Context, c engine.Stranded) error {
	log := s.log.WithField("container", c.Name)
	if err := s.docker.Start(ctx, c.ID); err != nil {
		if !engine.MentionsIPAM(err.Error()) {
			return err
		}
		log.Warnf("a container that was down for want of an address still cannot start: %v", err)
		return nil
	}
	log.WithField("was", c.Error).Info("started a container that was down for want of an address")
	guests, err := s.docker.Stranded(ctx, c.Modes())
	for _, guest := range guests {
		err = errors.Join(err, s.docker.Start(ctx, guest.ID))
	}
	return err
}

// cured reports whether what kept a container from starting is over.
//
// That its address is free does not suffice. The container that had it may be about to
// come back, so it takes a repair to have freed it.
func cured(c engine.Stranded, pulse api.Pulse, now time.Time) bool {
	if !c.HasRun && now.Sub(c.Created) > time.Hour {
		return false // Whoever ran it saw the error, and has moved on.
	}
	if wanted, ok := ipam.Wanted(c.Error); ok {
		return slices.ContainsFunc(pulse.Freed, wanted.Contains)
	}
	return regexp.MustCompile(driverWasOut).MatchString(c.Error)
}

// driverWasOut matches the engine's words for a driver that it could not reach, and the
// driver's for being unable to serve anyone.
const driverWasOut = `/IpamDriver\.|safe-ipam\.sock|(plugin|ipam driver:) "?\S*safe-ipam|` +
	`safe-ipam (has no record|is stopping|cannot (open|write))|the request (is empty|was cut off)`
