package move

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"safe-ipam/internal/engine"
	"safe-ipam/internal/job"
	"safe-ipam/internal/text"
)

// A run carries out a record. Each of its steps first looks at what the engine has, so the
// same code makes a move, tries it again, finishes one that was killed, and undoes one.
type run struct {
	docker *engine.Engine
	record
	result *Result
	cut    time.Time // when a container was first disconnected
}

func (r *run) complete(ctx context.Context, begun bool) error {
	if !begun {
		if err := r.write(ctx, r.docker); err != nil {
			r.result.Notes = nil
			r.tidy(ctx) // Only the answer may have been lost.
			return fmt.Errorf("%w; nothing was changed", err)
		}
	}
	before, after := r.before(), r.after()
	failure := persist(ctx, func() error { return r.converge(ctx, after, before) })
	moved := failure == nil
	if !moved && persist(ctx, func() error { return r.converge(ctx, before, after) }) != nil {
		// The driver or the guard may refuse the old subnet by now. Any network is better than none.
		var err error
		if moved, err = r.settle(ctx); err != nil {
			r.result.Outcome = Stuck
			return fmt.Errorf("%w; the move could be neither finished nor undone, so mend that and run 'safe-ipam move %s'", err, text.ShellWord(before.Name))
		}
	}
	if !moved {
		r.result.Notes = nil
	}
	if r.tidy(ctx); !moved {
		return fmt.Errorf("%w; the network keeps its old subnet and its containers", failure)
	}
	r.result.Outcome = Moved
	r.noteTaken(ctx, after)
	return nil
}

// noteTaken warns of a running container that was given the fixed address of a stopped one.
// The engine reserves none, and only a fixed address of its own would have kept it off.
func (r *run) noteTaken(ctx context.Context, l layout) {
	waiting := slices.DeleteFunc(l.members, func(m engine.Member) bool { return m.Running || len(m.Fixed()) == 0 })
	if len(waiting) == 0 {
		return
	}
	now, _ := r.docker.Members(ctx, l.Blueprint, nil) // The move itself has succeeded.
	for _, holder := range now {
		for _, m := range waiting {
			if holder.ID != m.ID && slices.ContainsFunc(m.Fixed(), holder.Has) {
				r.result.Notes = append(r.result.Notes,
					fmt.Sprintf("container %s now has the fixed address of %s, which is stopped; to start that, stop %[1]s for a moment", holder.Name, m.Name))
			}
		}
	}
}

// tidy removes the record.
func (r *run) tidy(ctx context.Context) {
	if err := persist(ctx, func() error { return r.remove(ctx, r.trialName(), r.name()) }); err != nil {
		r.result.Notes = append(r.result.Notes, fmt.Sprintf("the record of the move may be left (%v); 'safe-ipam doctor' tells", err))
	}
}

// persist gets over a container that was just starting, or an answer that was lost.
func persist(ctx context.Context, step func() error) (err error) {
	for try := range time.Duration(3) {
		job.Sleep(ctx, try*200*time.Millisecond)
		if err = step(); err == nil {
			break
		}
	}
	return err
}

// settle connects the containers to whichever network there is, or else to the new one.
func (r *run) settle(ctx context.Context) (moved bool, _ error) {
	now, err := r.lookUp(ctx, r.Network.Name)
	switch {
	case err != nil:
		return false, err
	case len(now) > 0 && r.before().is(now[0]):
		return false, r.attach(ctx, layout{now[0], r.Members})
	}
	return true, r.converge(ctx, r.after(), r.before())
}

// converge brings about one layout, in place of another. A network that is neither was made
// by someone else since the move began, and stays.
func (r *run) converge(ctx context.Context, want, old layout) error {
	now, err := r.lookUp(ctx, want.Name)
	if err == nil && len(now) > 0 && old.is(now[0]) {
		err, now = r.clear(ctx, now[0], want), nil
	}
	switch {
	case err != nil:
	case len(now) > 0:
		if !want.is(now[0]) {
			r.result.Notes = []string{fmt.Sprintf("someone else has made the network again, on %v, and that stays", now[0].Subnets())}
		}
		want.ID = now[0].ID
	default:
		want.ID, err = r.docker.Build(ctx, want.Blueprint)
	}
	if err != nil {
		return err
	}
	return r.attach(ctx, want)
}

// clear removes a network, once a trial has shown that its successor will be accepted.
func (r *run) clear(ctx context.Context, now engine.Blueprint, successor layout) error {
	if err := r.remove(ctx, r.trialName()); err != nil {
		return err
	}
	trial, err := successor.Trial(r.trialName(), now), error(nil)
	if trial.ID, err = r.docker.Build(ctx, trial); err != nil {
		return err
	}
	if err := r.docker.RemoveNetwork(ctx, trial); err != nil {
		return err
	}
	// A container that exits when it is cut off is restarted, and joins again. Its pauses double.
	for range 8 {
		var connected []engine.Member
		if connected, err = r.connected(ctx, r.docker, now); err != nil {
			return err
		}
		r.cut = cmp.Or(r.cut, time.Now())
		if err = each(atOnce, connected, func(m engine.Member) error { return r.docker.Detach(ctx, now, m) }); err == nil {
			err = r.docker.RemoveNetwork(ctx, now)
		}
		if err == nil {
			break
		}
	}
	return err
}

// connected returns the members that have an endpoint. It fails if anything else has one.
func (r record) connected(ctx context.Context, docker *engine.Engine, n engine.Blueprint) (members []engine.Member, _ error) {
	endpoints, err := docker.Endpoints(ctx, n)
	for _, m := range r.Members {
		had := len(endpoints)
		// That of a container which is just starting has only its name.
		if maps.DeleteFunc(endpoints, func(id, name string) bool { return id == m.ID || name == m.Name }); len(endpoints) < had {
			members = append(members, m)
		}
	}
	for _, name := range endpoints {
		return nil, fmt.Errorf("endpoint %s has just joined, or has no container; try again, or remove it with 'docker network disconnect --force %s %s'",
			name, text.ShellWord(n.Name), text.ShellWord(name))
	}
	return members, err
}

// attach connects every container that it can. Fixed addresses come first, or they would be taken.
func (r *run) attach(ctx context.Context, l layout) error {
	var fixed, running, stopped []engine.Member
	for _, m := range l.members {
		switch {
		case !m.Running:
			stopped = append(stopped, m)
		case len(m.Fixed()) > 0:
			fixed = append(fixed, m)
		default:
			running = append(running, m)
		}
	}
	attach := func(m engine.Member) error { return r.docker.Attach(ctx, l.Blueprint, m) }
	width := atOnce
	if l.ID == r.Network.ID {
		width = 1 // In order, they get back the addresses by which their neighbours still know them.
	}
	err := cmp.Or(each(width, fixed, attach), each(width, running, attach))
	if !r.cut.IsZero() && len(fixed)+len(running) > 0 {
		r.result.Offline = time.Since(r.cut).Round(10 * time.Millisecond).Seconds()
	}
	return cmp.Or(err, each(width, stopped, attach), r.revive(ctx, l))
}

// revive starts the containers whose restart fell in the gap. The engine does not try those again.
func (r *run) revive(ctx context.Context, l layout) error {
	stranded, err := r.docker.Stranded(ctx, []string{l.Name})
	for _, c := range stranded {
		if !slices.ContainsFunc(l.members, func(m engine.Member) bool { return m.ID == c.ID && m.Running }) {
			continue
		}
		if err := r.docker.Start(ctx, c.ID); err != nil {
			r.result.Notes = append(r.result.Notes, fmt.Sprintf("container %s exited during the move, and does not start (%v); see 'docker logs %[1]s'", c.Name, err))
		}
	}
	return err
}

// atOnce is how many containers are worked on at a time. One by one takes twice as long.
const atOnce = 8

// each acts on all containers, width at a time, and returns the first failure.
func each(width int, members []engine.Member, act func(engine.Member) error) error {
	var wg sync.WaitGroup
	slots, failures := make(chan struct{}, width), make([]error, len(members))
	for i, m := range members {
		slots <- struct{}{}
		wg.Go(func() {
			defer func() { <-slots }()
			failures[i] = job.Safely(func() error { return act(m) })
		})
	}
	wg.Wait()
	return cmp.Or(failures...)
}

func (r *run) lookUp(ctx context.Context, name string) ([]engine.Blueprint, error) {
	all, err := r.docker.Blueprints(ctx)
	return named(name, all), err
}

// remove removes the move's own networks. Docker 20.10 may have several of one name.
func (r *run) remove(ctx context.Context, names ...string) error {
	all, err := r.docker.Blueprints(ctx)
	for _, name := range names {
		for _, n := range named(name, all) {
			if err := r.docker.RemoveNetwork(ctx, n); err != nil {
				return err
			}
		}
	}
	return err
}
