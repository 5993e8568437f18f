package agent

import (
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/text"
)

// unenforced logs and counts what the agent leaves undone under MODE=warn.
type unenforced struct {
	warns atomic.Bool

	mu    sync.Mutex // guards all below
	total map[metrics.Action]uint64
	open  map[metrics.Action]map[string]bool
}

// would notes all that an action calls for now. Each counts once, for as long as it lasts.
func (u *unenforced) would(log logrus.FieldLogger, action metrics.Action, deeds ...string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.total == nil {
		u.total, u.open = map[metrics.Action]uint64{}, map[metrics.Action]map[string]bool{}
	}
	now := map[string]bool{}
	for _, deed := range deeds {
		if now[deed] = true; !u.open[action][deed] {
			u.total[action]++
			log.Warnf("would %s %s, but MODE is warn", action, deed)
		}
	}
	u.open[action] = now
}

func (u *unenforced) counts() map[metrics.Action]uint64 {
	u.mu.Lock()
	defer u.mu.Unlock()
	return maps.Clone(u.total)
}

func (a *agent) wouldSteer(avoid []netip.Prefix) {
	const named = 4
	var deeds []string
	if len(avoid) > 0 {
		deeds = []string{fmt.Sprintf("Docker around %s of its pools, starting with %s", text.Count(len(avoid), "range"), text.List(avoid[:min(len(avoid), named)]))}
	}
	a.unenforced.would(a.log, metrics.Steer, deeds...)
}
