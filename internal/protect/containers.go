package protect

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sethvargo/go-retry"
	"golang.org/x/sync/semaphore"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/text"
)

// This file stops containers for a restart of Docker, and starts them again.

const (
	// settleTime is how long a container has to keep running, to count as back.
	settleTime = 2 * time.Second
	// startRounds is how often one is started. It may exit for want of another that nothing names as its dependency.
	startRounds = 3
	// healthPatience is how long one waits for a dependency to become healthy.
	healthPatience = 2 * time.Minute
)

// withSharers adds to some containers the others that have joined their namespaces, and so have to be restarted with them.
func withSharers(some, all docker.Containers) docker.Containers {
	isAmong := func(reference string) bool {
		return slices.ContainsFunc(some, func(c docker.Container) bool { return c.Is(reference) })
	}
	more := all.Where(func(c docker.Container) bool { return isAmong(c.ID) || slices.ContainsFunc(c.Shares, isAmong) })
	if len(more) == len(some) {
		return more
	}
	return withSharers(more, all)
}

// A dependency is a container that another needs to be running when it starts, or even to be healthy.
type dependency struct {
	docker.Container
	healthy bool
}

// dependencies returns the dependencies that a container has among others.
func dependencies(c docker.Container, others docker.Containers) (found []dependency) {
	label := func(of docker.Container, name string) string { return of.Needs.Labels[docker.ComposeLabel+name] }
	// Each entry of the label is service:condition:restart.
	dependsOn, labelled := c.Needs.Labels[docker.ComposeLabel+"depends_on"]
	conditions := map[string]string{}
	for entry := range strings.SplitSeq(dependsOn, ",") {
		service, condition, _ := strings.Cut(entry, ":")
		conditions[service] = condition
	}
	for _, other := range others {
		inProject := label(c, "project") != "" && label(c, "project") == label(other, "project")
		condition, named := conditions[label(other, "service")]
		switch {
		case other.ID == c.ID:
		case inProject && labelled && named:
			found = append(found, dependency{other, strings.HasPrefix(condition, "service_healthy")})
		case slices.ContainsFunc(slices.Concat(c.Shares, c.Links), other.Is):
			found = append(found, dependency{Container: other})
		case inProject && !labelled && other.Created.Before(c.Created): // Compose 1 has no such label, but creates dependencies first.
			found = append(found, dependency{Container: other})
		}
	}
	return found
}

// inStartOrder sorts containers so that each comes after its dependencies, and otherwise as they were last started.
func inStartOrder(all docker.Containers) (sorted docker.Containers) {
	visited := map[string]bool{}
	var visit func(docker.Container)
	visit = func(c docker.Container) {
		if visited[c.ID] {
			return
		}
		visited[c.ID] = true
		for _, d := range dependencies(c, all) {
			visit(d.Container)
		}
		sorted = append(sorted, c)
	}
	for _, c := range slices.SortedStableFunc(slices.Values(all), func(a, b docker.Container) int { return a.Started.Compare(b.Started) }) {
		visit(c)
	}
	return sorted
}

// due returns the containers that an unfinished restart has yet to start.
// One that has run since then is none, for someone may have stopped it on purpose.
func (r restartRecord) due(all docker.Containers) docker.Containers {
	return all.Where(func(c docker.Container) bool { return r.hasEnded(c) && (r.Time.IsZero() || c.Started.Before(r.Time)) })
}

// hasEnded reports whether a container is down by the restart's doing. One that was to run on may have come to its own end.
func (r restartRecord) hasEnded(c docker.Container) bool {
	return !c.Running && (slices.Contains(r.Stopped, c.ID) || c.ExitCode != 0)
}

// stopAll stops containers all at once, as dockerd does. It reports no failure, since the restart
// has to go on: the others are down, and it may be what ends a deadlock of Docker 20.10's.
func stopAll(ctx context.Context, engine *docker.Client, containers docker.Containers) {
	const pause = time.Second
	var wg sync.WaitGroup
	for _, c := range containers {
		wg.Go(func() {
			// The client gives up on an answer after a minute, and the container may be allowed longer.
			_ = retry.Do(ctx, retry.WithMaxDuration(c.StopTimeout, retry.NewConstant(pause)), func(ctx context.Context) error {
				return retry.RetryableError(engine.Stop(ctx, c.ID))
			})
		})
	}
	wg.Wait()
}

// A starter brings back the containers that ran before a restart.
type starter struct {
	engine   *docker.Client
	progress func(doing string)
	// all holds the containers that ran, as last seen.
	all docker.Containers

	mu       sync.Mutex       // guards failures
	failures map[string]error // of each container's last start, by its id
}

// bringBack starts some of the containers, and returns the ones that do not run in the end.
// One that exits with 0 has done its work.
func (s *starter) bringBack(ctx context.Context, due docker.Containers) (down docker.Containers, err error) {
	for round := 0; round < startRounds && len(due) > 0; round++ {
		s.progress("starting " + text.Count(len(due), "container"))
		restartable := s.all.Where(func(c docker.Container) bool { return c.Running && !c.AutoRemove })
		due = withSharers(due, slices.Concat(due, restartable))
		stopAll(ctx, s.engine, due.Where(func(c docker.Container) bool { return c.Running }))
		s.startAll(ctx, due)
		job.Sleep(ctx, settleTime)
		if s.all, err = s.engine.Containers(ctx, s.all.IDs()); err != nil {
			return nil, err
		}
		due = s.all.Where(func(c docker.Container) bool {
			failure, tried := s.failures[c.ID]
			return tried && !c.Running && (failure != nil || c.ExitCode != 0)
		})
	}
	return due, nil
}

// startAll starts each container as soon as its dependencies allow.
func (s *starter) startAll(ctx context.Context, due docker.Containers) {
	places := semaphore.NewWeighted(int64(s.engine.EndpointsAtOnce()))
	tried := map[string]chan struct{}{}
	var wg sync.WaitGroup
	for _, c := range inStartOrder(due) {
		needs := dependencies(c, s.all)
		var earlier []chan struct{} // Only earlier containers count, so that a cycle holds up nothing.
		for _, d := range needs {
			if ended, isDue := tried[d.ID]; isDue {
				earlier = append(earlier, ended)
			}
		}
		ended := make(chan struct{})
		tried[c.ID] = ended
		wg.Go(func() {
			defer close(ended)
			for _, other := range earlier {
				<-other
			}
			s.awaitHealth(ctx, needs)
			s.start(ctx, c, places)
		})
	}
	wg.Wait()
}

// awaitHealth waits for the result of the health checks that are asked for.
// Whatever that is, the dependent is better off started.
func (s *starter) awaitHealth(ctx context.Context, needs []dependency) {
	const pollInterval = time.Second / 2
	var ids []string
	for _, d := range needs {
		if d.healthy {
			ids = append(ids, d.ID)
		}
	}
	for deadline := time.Now().Add(healthPatience); ids != nil && time.Now().Before(deadline); job.Sleep(ctx, pollInterval) {
		now, err := s.engine.Containers(ctx, ids)
		if err != nil || !slices.ContainsFunc(now, func(c docker.Container) bool { return c.AwaitsHealth }) {
			return
		}
	}
}

func (s *starter) start(ctx context.Context, c docker.Container, places *semaphore.Weighted) {
	err := places.Acquire(ctx, 1)
	if err == nil {
		err = s.engine.Start(ctx, c.ID)
		places.Release(1)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures[c.ID] = err
}

// explain words the failure of containers that are down.
func (s *starter) explain(down docker.Containers) error {
	var problems []string
	for _, c := range down {
		problem := fmt.Sprintf("exits with status %d, as 'docker logs %s' may explain", c.ExitCode, text.ShellWord(c.Name))
		if err := s.failures[c.ID]; err != nil {
			problem = fmt.Sprintf("does not start (%v)", err)
		}
		problems = append(problems, fmt.Sprintf("container %s ran before the restart, and %s", c.Name, problem))
	}
	return fmt.Errorf("%s; mend that or remove the container, and run this again", strings.Join(problems, "; "))
}
