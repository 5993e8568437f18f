package move

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/moby/moby/api/types/network"
	"github.com/sethvargo/go-retry"
	"golang.org/x/sync/errgroup"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/references"
	"safe-ipam/internal/socket"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
)

// recordLabel holds a record. A later format gets another label.
const recordLabel = "safe-ipam.move.v1"

// lock makes moves take turns.
func lock(engine *docker.Client) socket.Lock {
	return socket.Lock{Name: "safe-ipam-move", Engine: engine.Target.Socket()}
}

// A record is all that it takes to finish a move or to undo it. It is kept in dockerd, and
// not in a file, so that it outlasts a reboot and is found by every user and by the agent.
type record struct {
	Network    docker.Network  `json:"network"`
	Members    []docker.Member `json:"members"`
	Shifts     []cidr.Shift    `json:"shifts"`
	IPAMDriver string          `json:"ipam_driver"`
	// LeftBehind holds the old addresses that references name.
	LeftBehind []netip.Addr `json:"left_behind,omitempty"`
	// Ranges holds the address ranges that are not shifted but new, each for the new subnet in which it lies.
	Ranges []netip.Prefix `json:"ranges,omitempty"`
}

// leftBehindLabel is on a network whose move has left references behind, and holds the addresses that the references name.
const leftBehindLabel = "safe-ipam.left-behind"

// LeftBehind returns the addresses that a network has given up, and that references named at the time.
func LeftBehind(n docker.Network) []netip.Prefix {
	old, _ := cidr.ParseList(n.Labels[leftBehindLabel]) // Whoever else has written that label gets no finding.
	return old
}

func (r record) changesNothing() bool {
	return len(r.Shifts) == 0 && r.IPAMDriver == r.Network.IPAM.Driver
}

// A layout is a network with its containers.
type layout struct {
	docker.Network
	members []docker.Member
}

func (r record) before() layout {
	return layout{r.Network, r.Members}
}

func (r record) after() layout {
	l := layout{r.Network, slices.Clone(r.Members)}
	l.ID = ""
	l.IPAM.Driver = r.IPAMDriver
	if len(r.LeftBehind) > 0 {
		old := append(LeftBehind(r.Network), references.Singles(r.LeftBehind...)...)
		slices.SortFunc(old, netip.Prefix.Compare)
		l.Labels = map[string]string{}
		maps.Copy(l.Labels, r.Network.Labels)
		l.Labels[leftBehindLabel] = text.List(slices.Compact(old))
	}
	for _, shift := range r.Shifts {
		l.Network = l.Shifted(shift)
		for i, m := range l.members {
			l.members[i] = m.Shifted(shift)
		}
	}
	for i, config := range l.IPAM.Config {
		if at := slices.IndexFunc(r.Ranges, config.Subnet.Overlaps); at >= 0 {
			l.IPAM.Config[i].IPRange = r.Ranges[at] // Shifted has made the copy.
		}
	}
	return l
}

// is reports whether a network is this layout's, or was made from it.
func (l layout) is(n docker.Network) bool {
	return n.ID == l.ID || n.IPAM.Driver == l.IPAM.Driver && slices.Equal(n.Prefixes(), l.Prefixes())
}

// name names the network that holds the record.
func (r record) name() string {
	return fmt.Sprintf("safe-ipam-move-%.12s", r.Network.ID)
}

// AnyBegun reports whether a list of networks has the record of a move.
func AnyBegun(all docker.Networks) bool {
	return slices.ContainsFunc(all, func(n docker.Network) bool { return n.Labels[recordLabel] != "" })
}

// Unfinished returns the networks whose move has begun, or else reports that a move is under way.
func Unfinished(ctx context.Context, engine *docker.Client) (names []string, underWay bool, _ error) {
	if _, begun, err := records(ctx, engine); len(begun) == 0 {
		return nil, false, err
	}
	unlock, err := lock(engine).Try()
	if errors.Is(err, socket.ErrLocked) {
		return nil, true, nil
	} else if err != nil {
		return nil, false, err
	}
	defer unlock()
	_, begun, err := records(ctx, engine) // One may have ended in between.
	return slices.Sorted(maps.Keys(begun)), false, err
}

// records returns all networks, and the records of the moves that have begun, by the name of the network.
func records(ctx context.Context, engine *docker.Client) (docker.Networks, map[string]record, error) {
	all, err := engine.ListNetworks(ctx)
	found := map[string]record{}
	for _, n := range all {
		var r record
		if content, ok := n.Labels[recordLabel]; ok && n.ConfigOnly {
			if err := json.Unmarshal([]byte(content), &r); err != nil || r.name() != n.Name {
				return nil, nil, fmt.Errorf(
					"network %s is not the record of a move that its label claims; remove it with 'docker network rm %.12s'", n.Name, n.ID)
			}
			found[r.Network.Name] = r
		}
	}
	return all, found, err
}

// A run carries out a record. Each of its steps first looks at what dockerd has, so the
// same code makes a move, tries it again, finishes one that was killed, and undoes one.
type run struct {
	docker   *docker.Client
	progress func(doing string)
	record
	result *Result
	cut    time.Time // when a container was first disconnected
}

func (r *run) say(format string, args ...any) {
	r.progress(fmt.Sprintf("network %s: %s", r.Network.Name, fmt.Sprintf(format, args...)))
}

func (r *run) complete(ctx context.Context, begun bool) error {
	if !begun {
		content, _ := json.Marshal(r.record) // None of its types can fail.
		if err := r.docker.StoreLabels(ctx, r.name(), map[string]string{recordLabel: string(content)}); err != nil {
			r.result.Notes = nil
			r.tidy(ctx) // Only the answer may have been lost.
			return fmt.Errorf("%w; nothing was changed", err)
		}
	}
	before, after := r.before(), r.after()
	failure := withRetries(ctx, func() error { return r.converge(ctx, after, before) })
	moved := failure == nil
	if !moved && withRetries(ctx, func() error { return r.converge(ctx, before, after) }) != nil {
		// The driver or the guard may refuse the old subnet by now. Any network is better than none.
		var err error
		if moved, err = r.settle(ctx); err != nil {
			r.result.Outcome = Stuck
			_ = r.resumeRestarts(ctx) // The record stays, so the next run tries again.
			return fmt.Errorf("%w; the move could be neither finished nor undone, so mend that and run 'safe-ipam move %s'", err,
				text.ShellWord(before.Name))
		}
	}
	if !moved {
		r.result.Notes = nil
	}
	r.tidy(ctx)
	if refusal, is := errors.AsType[unconnectable](failure); is && !moved && r.cut.IsZero() {
		return codes.Refuse(codes.Declined, "%v", refusal)
	}
	if !moved {
		return fmt.Errorf("%w; the network keeps its old subnet and its containers", failure)
	}
	r.result.Outcome = Moved
	r.noteTaken(ctx, after)
	return nil
}

// noteTaken warns of a running container that was given the fixed address of a stopped one.
// dockerd reserves none, and only a fixed address of its own would have kept it off.
func (r *run) noteTaken(ctx context.Context, l layout) {
	waiting := slices.DeleteFunc(l.members, func(m docker.Member) bool { return m.Running || len(m.Fixed()) == 0 })
	if len(waiting) == 0 {
		return
	}
	now, _ := r.docker.Members(ctx, l.Network, nil) // The move itself has succeeded.
	for _, holder := range now {
		for _, m := range waiting {
			if holder.ID != m.ID && slices.ContainsFunc(m.Fixed(), holder.Has) {
				r.result.Notes = append(r.result.Notes,
					fmt.Sprintf("container %s now has the fixed address of %s, which is stopped; to start that, stop %[1]s for a moment",
						holder.Name, m.Name))
			}
		}
	}
}

// tidy ends a move. The record goes last, since it leads to all else that may be left.
func (r *run) tidy(ctx context.Context) {
	err := r.resumeRestarts(ctx)
	if err == nil {
		err = withRetries(ctx, func() error { return r.removeRecord(ctx) })
	}
	if err != nil {
		r.result.Notes = append(r.result.Notes, fmt.Sprintf("the record of the move may be left (%v); 'safe-ipam doctor' tells", err))
	}
}

// settle connects the containers to whichever network there is, or else to the new one.
func (r *run) settle(ctx context.Context) (moved bool, _ error) {
	all, err := r.docker.ListNetworks(ctx)
	switch now := all.Named(r.Network.Name); {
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
	all, err := r.docker.ListNetworks(ctx)
	now := all.Named(want.Name)
	if err == nil && len(now) > 0 && old.is(now[0]) {
		err = r.clear(ctx, now[0], want)
		now = nil
	}
	switch {
	case err != nil:
	case len(now) > 0:
		if !want.is(now[0]) {
			r.result.Notes = []string{fmt.Sprintf("someone else has made the network again, on %v, and that stays", now[0].Prefixes())}
		}
		want.ID = now[0].ID
	default:
		want.ID, err = r.docker.CreateNetwork(ctx, want.Network)
	}
	if err != nil {
		return err
	}
	return r.attach(ctx, want)
}

// clear removes a network, once a trial has shown that its successor will work.
func (r *run) clear(ctx context.Context, now docker.Network, successor layout) (err error) {
	if err := r.try(ctx, now, successor); err != nil {
		return err
	}
	// A container that exits when it is cut off is restarted, and joins again. Its pauses double.
	for range 8 {
		var connected []docker.Member
		if connected, err = r.connected(ctx, r.docker, now); err != nil {
			return err
		}
		r.say("disconnecting %s", text.Count(len(connected), "container"))
		r.cut = cmp.Or(r.cut, time.Now())
		if err = each(r.docker.EndpointsAtOnce(), connected,
			func(m docker.Member) error { return r.docker.Detach(ctx, now, m) }); err == nil {
			err = r.docker.RemoveNetwork(ctx, now)
		}
		if err == nil {
			break
		}
	}
	return err
}

// connected returns the members that have an endpoint. It fails if anything else has one.
func (r record) connected(ctx context.Context, engine *docker.Client, n docker.Network) (members []docker.Member, _ error) {
	inspected, err := engine.InspectNetwork(ctx, n.ID)
	endpoints := inspected.Containers
	for _, m := range r.Members {
		had := len(endpoints)
		// The endpoint of a container which is just starting has only its name.
		maps.DeleteFunc(endpoints, func(id string, e network.EndpointResource) bool { return id == m.ID || e.Name == m.Name })
		if len(endpoints) < had {
			members = append(members, m)
		}
	}
	for _, e := range endpoints {
		return nil, fmt.Errorf(
			"endpoint %s has just joined, or has no container; try again, or remove it with 'docker network disconnect --force %s %s'",
			e.Name, text.ShellWord(n.Name), text.ShellWord(e.Name))
	}
	return members, err
}

// attach connects every container that it can. Fixed addresses come first, or they would be taken.
func (r *run) attach(ctx context.Context, l layout) error {
	const precision = 10 * time.Millisecond
	var fixed, running, stopped []docker.Member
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
	attach := func(m docker.Member) error { return r.docker.Attach(ctx, l.Network, m) }
	width := r.docker.EndpointsAtOnce()
	if l.ID == r.Network.ID {
		width = 1 // In order, they get back the addresses by which their neighbours still know them.
	}
	if !r.cut.IsZero() {
		r.say("connecting %s", text.Count(len(l.members), "container"))
	}
	// No failure stops the next group, since each container is better off with its network.
	fixedErr := each(width, fixed, attach)
	runningErr := each(width, running, attach)
	if !r.cut.IsZero() && len(fixed)+len(running) > 0 {
		r.result.Offline = time.Since(r.cut).Round(precision).Seconds()
	}
	stoppedErr := each(width, stopped, attach)
	return cmp.Or(fixedErr, runningErr, stoppedErr)
}

// resumeRestarts starts the containers whose restart has failed, since dockerd does not try them again. A restart
// fails while the network is gone, and for as long as a container's settings name a trial that is gone.
func (r *run) resumeRestarts(ctx context.Context) error {
	trialErr := withRetries(ctx, func() error { return r.forgetTrial(ctx) })
	startErr := withRetries(ctx, func() error { return r.startFailed(ctx) })
	return cmp.Or(trialErr, startErr)
}

func (r *run) startFailed(ctx context.Context) error {
	failed, err := r.docker.FailedStarts(ctx, []string{r.Network.Name})
	for _, c := range failed {
		if !slices.ContainsFunc(r.Members, func(m docker.Member) bool { return m.ID == c.ID && m.Running }) {
			continue
		}
		if err := r.docker.Start(ctx, c.ID); err != nil {
			r.result.Notes = append(r.result.Notes,
				fmt.Sprintf("container %s exited during the move, and does not start (%v); see 'docker logs %[1]s'", c.Name, err))
		}
	}
	return err
}

func (r *run) removeRecord(ctx context.Context) error {
	all, err := r.docker.ListNetworks(ctx)
	for _, n := range all.Named(r.name()) { // Docker 20.10 may have several of one name.
		if err := r.docker.RemoveNetwork(ctx, n); err != nil {
			return err
		}
	}
	return err
}

// withRetries gets over a container that was just starting, or an answer that was lost.
func withRetries(ctx context.Context, step func() error) error {
	const firstPause = 200 * time.Millisecond
	return retry.Do(ctx, retry.WithMaxRetries(2, retry.NewExponential(firstPause)),
		func(context.Context) error { return retry.RetryableError(step()) })
}

// each acts on all containers, width at a time, and returns the first failure.
func each(width int, members []docker.Member, act func(docker.Member) error) error {
	var group errgroup.Group
	group.SetLimit(width)
	for _, m := range members {
		group.Go(func() error { return job.Safely(func() error { return act(m) }) })
	}
	return group.Wait()
}
