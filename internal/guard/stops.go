package guard

import (
	"maps"
	"regexp"
	"sync"
)

// stops holds the containers that were last told to stop, by the name or the start of the id that was given.
type stops struct {
	mu    sync.Mutex // guards all below
	calls uint64
	last  map[string]order
}

// An order is a call to stop or to start a container.
type order struct {
	serial uint64
	stop   bool
}

var containerOrder = regexp.MustCompile(`^/containers/([^/]+)/(stop|kill|start|restart)$`)

func (s *stops) note(c call) {
	const kept, longest = 4096, 255
	match := containerOrder.FindStringSubmatch(c.path)
	if match == nil || len(match[1]) > longest {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls++
	if s.last == nil {
		s.last = map[string]order{}
	} else if len(s.last) > 2*kept {
		maps.DeleteFunc(s.last, func(_ string, o order) bool { return o.serial+kept < s.calls })
	}
	s.last[match[1]] = order{s.calls, match[2] == "stop" || match[2] == "kill"}
}

// Stopped reports whether the last order for a container was to stop, and whether the guard sees dockerd's calls.
func (g *Guard) Stopped(id, name string) (stopped, watched bool) {
	g.stops.mu.Lock()
	defer g.stops.mu.Unlock()
	last := g.stops.last[name]
	for length := range len(id) {
		if o := g.stops.last[id[:length+1]]; o.serial > last.serial {
			last = o
		}
	}
	return last.stop, g.Counts().Active
}
