package docker

import (
	"testing"
	"time"

	"github.com/moby/moby/api/types/swarm"
)

func TestWhenNodesHadJoined(t *testing.T) {
	// Each task was made at 10 s, and last written at 90 s.
	task := func(node string, state swarm.TaskState, at int64) swarm.Task {
		return swarm.Task{
			NodeID: node, Status: swarm.TaskStatus{State: state, Timestamp: time.Unix(at, 0)},
			Meta: swarm.Meta{CreatedAt: time.Unix(10, 0), UpdatedAt: time.Unix(90, 0)},
		}
	}
	const running, starting = swarm.TaskStateRunning, swarm.TaskStateStarting
	for name, c := range map[string]struct {
		tasks []swarm.Task
		want  time.Time
	}{
		"the last node's first task": {
			[]swarm.Task{task("a", running, 20), task("b", running, 50), task("b", running, 30), task("b", starting, 60)},
			time.Unix(30, 0),
		},
		"a node is still joining": {[]swarm.Task{task("a", running, 20), task("b", starting, 30)}, time.Time{}},
		"a task has no node yet":  {[]swarm.Task{task("a", running, 20), task("", swarm.TaskStatePending, 30)}, time.Unix(20, 0)},
		"a clock is slow":         {[]swarm.Task{task("a", running, 5)}, time.Unix(90, 0)},
		"a clock is fast":         {[]swarm.Task{task("a", running, 500)}, time.Unix(90, 0)},
	} {
		var use overlayUse
		for _, each := range c.tasks {
			use = use.withTask(each)
		}
		if got := use.joined(); !got.Equal(c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
