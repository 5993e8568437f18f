package reconcile

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
)

// A Healer is what the agent adds to a repair: it has Swarm allocate again, and starts
// the containers that are down only because of the driver.
type Healer struct {
	*Reconciler
	// Job paces the work. Kicking it asks for a repair.
	Job *job.Job
	Log logrus.FieldLogger
	// Changed is called when a repair may have changed what an audit finds.
	Changed func()
	// Stopped reports whether a container was told to stop, and not to start since. dockerd keeps no trace of
	// a stop for a container that is down already, so only the guard can know. Watched says that it sees all calls.
	Stopped func(id, name string) (stopped, watched bool)

	left atomic.Pointer[job.Result[[]repair.Step]]

	// The rest is the job's own. Each holds what the driver had done at the time.
	checked, retried api.Activity
	tried            map[string]attempt // by container
}

// An attempt is a reason to try a start. Each container gets one try for each, since
// a failed start would otherwise prompt the next.
type attempt struct {
	instance string
	repairs  uint64
}

// NewHealingJob returns a job for a Healer.
func NewHealingJob() *job.Job {
	const settle = time.Second / 2 // Several containers may fail for one cause.
	return job.New(job.Pace{Settle: settle, Rest: job.UsualRest})
}

// Run heals until ctx ends.
func (h *Healer) Run(ctx context.Context) {
	h.tried = map[string]attempt{}
	h.Job.Run(ctx, h.heal, func(err error) { h.Log.Warnf("nothing is healed for now: %v", err) })
}

// Unrepaired returns what the last repair could not mend, or ErrOtherEngine.
func (h *Healer) Unrepaired(context.Context) ([]repair.Step, error) {
	left := cmp.Or(h.left.Load(), &job.Result[[]repair.Step]{})
	return left.Value, left.Err
}

func (h *Healer) heal(ctx context.Context) error {
	checked := h.checked
	h.checked = api.Activity{} // After any failure, a container may have failed to start too.
	result, err := h.Repair(ctx, false)
	if err != nil && !errors.Is(err, ErrOtherEngine) {
		return err
	}
	h.noteResult(ctx, result.Steps, err)
	if err != nil {
		return nil
	}
	now, err := h.Plugin.Activity(ctx)
	if err != nil {
		return err
	}
	if MayHaveFailed(checked, now) {
		err = h.startFailed(ctx, result.ours, now)
	}
	if err == nil {
		h.checked = now
	}
	return errors.Join(err, h.retryAllocations(ctx, result.led, now))
}

// MayHaveFailed reports whether a container may have failed to start, or may start now, between two
// reports of the driver's activity. Any refusal may come of a leak, or cause one: after a refused
// --ip6, dockerd keeps the IPv4 address.
func MayHaveFailed(before, after api.Activity) bool {
	return after.Instance != before.Instance || after.Repairs != before.Repairs || !maps.Equal(after.Refusals, before.Refusals)
}

func (h *Healer) noteResult(ctx context.Context, steps []repair.Step, otherEngine error) {
	if slices.ContainsFunc(steps, func(step repair.Step) bool { return step.Young || step.Suspended }) {
		h.Job.KickAfter(repair.Grace / 2)
	}
	mended := slices.ContainsFunc(steps, repair.Step.Changes)
	last, lastErr := h.Unrepaired(ctx)
	steps = slices.DeleteFunc(steps, func(step repair.Step) bool { return !step.Doubled && !step.Lost && !step.Suspended })
	h.left.Store(&job.Result[[]repair.Step]{Value: steps, Err: otherEngine})
	if mended || !slices.Equal(last, steps) || (lastErr == nil) != (otherEngine == nil) {
		h.Changed()
	}
}

// retryAllocations has a leader try again, once for each reason to think that it would now succeed:
// the driver has come back, or its settings have changed while an overlay has no subnet.
func (h *Healer) retryAllocations(ctx context.Context, overlays docker.Networks, now api.Activity) error {
	empty := slices.ContainsFunc(overlays, docker.Network.Unallocated)
	affected := empty || slices.ContainsFunc(overlays, func(n docker.Network) bool { return n.IPAMDriver() != docker.BuiltInDriver })
	if !affected || now.Instance == h.retried.Instance && (!empty || now.Revision == h.retried.Revision) {
		return nil
	}
	err := h.Docker.RetryAllocations(ctx)
	if err == nil {
		h.retried = now
		h.Job.KickAfter(repair.Grace) // By then the calls that waited for the driver have been made, and some for nothing.
	}
	return err
}

// startFailed goes by dockerd's records and the driver's, so it does not matter who made the repair.
func (h *Healer) startFailed(ctx context.Context, networks docker.Networks, activity api.Activity) error {
	failed, err := h.Docker.FailedStarts(ctx, networks.Names())
	now := attempt{activity.Instance, activity.Repairs}
	for _, c := range failed {
		stopped, watched := h.Stopped(c.ID, c.Name)
		if stopped || h.tried[c.ID] == now || !cured(c, activity.Freed, time.Now()) {
			continue
		}
		if c.UnlessStopped && !watched && tookAPerson(c) {
			h.tried[c.ID] = now
			h.Log.WithField("container", c.Name).
				Warnf("a container can start again, and is left down in case it was stopped meanwhile; run 'docker start %s'",
					text.ShellWord(c.Name))
			continue
		}
		failure := h.start(ctx, c)
		err = errors.Join(err, failure)
		if failure == nil {
			h.tried[c.ID] = now
		}
	}
	return err
}

// start starts a container, and the others that could not start for want of its network.
// A refusal by the driver is no failure, for another try would change nothing.
func (h *Healer) start(ctx context.Context, c docker.FailedStart) error {
	log := h.Log.WithField("container", c.Name)
	if err := h.Docker.Start(ctx, c.ID); err != nil {
		if !strings.Contains(err.Error(), "IpamDriver.") {
			return err
		}
		log.Warnf("a container that was down for want of an address still cannot start: %v", err)
		return nil
	}
	log.WithField("was", c.Error).Info("started a container that was down for want of an address")
	sharing, err := h.Docker.FailedStarts(ctx, []string{"container:" + c.ID, "container:" + c.Name})
	for _, other := range sharing {
		if stopped, _ := h.Stopped(other.ID, other.Name); !stopped {
			err = errors.Join(err, h.Docker.Start(ctx, other.ID))
		}
	}
	return err
}

// unreachable matches dockerd's words for a driver that it could not call.
var unreachable = regexp.MustCompile(`/IpamDriver\.|safe-ipam\.sock|(plugin|ipam driver:) "?\S*safe-ipam`)

// cured reports whether what kept a container from starting is over.
//
// That its address is free does not suffice. The container that had it may be about to
// come back, so it takes a repair to have freed it.
func cured(c docker.FailedStart, freed []netip.Addr, now time.Time) bool {
	const abandonedAfter = time.Hour
	if !c.HasRun && now.Sub(c.Created) > abandonedAfter {
		return false // Whoever ran it saw the error, and has moved on.
	}
	switch refusal := codes.ParseTag(c.Error); refusal.Code {
	case codes.AddressTaken, codes.NoAddress:
		return slices.ContainsFunc(freed, refusal.Wanted.Contains)
	case codes.StateLost, codes.BadState, codes.Unavailable:
		return true
	}
	return unreachable.MatchString(c.Error)
}

// tookAPerson reports whether the cause of a failed start lasted until someone mended it, by enabling the driver
// or making room on its disk. The agent mends the others within seconds.
func tookAPerson(c docker.FailedStart) bool {
	code := codes.ParseTag(c.Error).Code
	return code == "" || code == codes.BadState
}
