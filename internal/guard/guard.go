// Package guard is an authorization plugin that judges the networks of other IPAM drivers.
//
// Every call of the Engine API waits for it twice, and fails if it does. So it looks at
// the method and the path and no further unless the call is its business, and it allows
// whatever it cannot judge. Bodies hold users' secrets, and are never logged or kept.
package guard

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/docker/go-plugins-helpers/authorization"
	"github.com/docker/go-plugins-helpers/sdk"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

const (
	// verdictTimeout is the longest that a call waits for a verdict.
	verdictTimeout = 2 * time.Second
	// engineTimeout is the part of that which may go on a question to dockerd.
	engineTimeout = verdictTimeout / 4
	// removalTimeout is for removing a harmful network. dockerd gives up on the guard after 30 s.
	removalTimeout = 20 * time.Second
)

// Config is what a Guard needs from the world.
type Config struct {
	Deployment api.Deployment
	Engine     *docker.Client
	Pools      *docker.PoolCache
	Routes     *steering.Routes
	Authorize  func(context.Context, ipam.ForeignRequest) (api.Ruling, error)
	Log        logrus.FieldLogger
}

// A Guard is safe for concurrent use.
type Guard struct {
	cfg     Config
	creates *creates
	stops   stops

	calls, callsWhenIdle atomic.Uint64
	steered, unjudged    atomic.Uint64
	wasActive            bool // as of the last Observe
}

// New returns a guard that has seen no call.
func New(cfg Config) *Guard {
	return &Guard{cfg: cfg, creates: newCreates(cfg.Log, cfg.Routes)}
}

// Observe runs calls, which must reach dockerd or fail, and learns from them whether the
// guard is still in force. dockerd drops one without a word. Its runs must not overlap.
func (g *Guard) Observe(calls func() error) {
	before := g.calls.Load()
	if calls() != nil {
		return
	}
	active := g.calls.Load() != before
	if !active {
		g.callsWhenIdle.Store(before)
	}
	if active && !g.wasActive {
		g.cfg.Log.Info("the guard is in force")
	} else if !active && g.wasActive {
		g.cfg.Log.Warn("the guard is no longer in force; if that is not meant, see 'safe-ipam guard status'")
	}
	g.wasActive = active
}

// Counts says what a guard has done since it started.
type Counts struct {
	// Active says that dockerd's calls pass through it.
	Active            bool
	Steered, Unjudged uint64
}

// Counts returns what the guard has done so far.
func (g *Guard) Counts() Counts {
	return Counts{Active: g.calls.Load() != g.callsWhenIdle.Load(), Steered: g.steered.Load(), Unjudged: g.unjudged.Load()}
}

// Serve answers dockerd until l is closed. It never drops an idle connection, since a
// call that meets a closing one is delayed, and then sent again without its body.
// See https://github.com/moby/moby/issues/39331.
func (g *Guard) Serve(l net.Listener) error {
	h := sdk.NewHandler(fmt.Sprintf(`{"Implements": [%q]}`, authorization.AuthZApiImplements))
	h.HandleFunc("/"+authorization.AuthZApiRequest, answering(g.before))
	h.HandleFunc("/"+authorization.AuthZApiResponse, answering(g.afterCreate))
	return h.Serve(l)
}

// answering stands in for the library's handler, which fails the user's call when
// dockerd's is empty, as it is when dockerd tries again after a crash of the plugin.
func answering(refusal func(*authorization.Request) string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var req struct {
			authorization.Request
			// The library parses certificates, and one that it rejects would lose the call.
			RequestPeerCertificates json.RawMessage
		}
		var why string
		if json.NewDecoder(r.Body).Decode(&req) == nil {
			why = refusal(&req.Request)
		}
		sdk.EncodeResponse(w, authorization.Response{Allow: why == "", Msg: text.Plain(why)}, false)
	}
}

// before returns why a call must not be made, if it must not.
func (g *Guard) before(req *authorization.Request) string {
	g.calls.Add(1)
	if req.RequestURI == api.GuardProbe {
		return g.showItself()
	}
	c := callOf(req)
	if c.createsNetwork() {
		return g.beforeCreate(c)
	}
	g.stops.note(c)
	if c.RequestMethod == http.MethodPost && c.path == "/swarm/init" {
		return g.beforeInit(c)
	}
	if plugin, ok := c.stopsPlugin(); ok && g.cfg.Deployment == api.ManagedPlugin && g.isAgent(plugin) {
		return "this plugin is the guard, and dockerd would not start again without it; run 'sudo safe-ipam guard off' first"
	}
	return ""
}

func (g *Guard) showItself() string {
	const answer = "the guard is in force"
	if g.cfg.Pools.AreHidden() {
		return codes.Refuse(codes.PoolsUnknown, answer+", and does not know Docker's address pools").Tagged()
	}
	return answer
}

func (g *Guard) isAgent(reference string) bool {
	name, err := inTime(func(ctx context.Context) (string, error) { return g.cfg.Engine.PluginName(ctx, reference) })
	if err != nil {
		name = reference
	}
	return docker.NamesAgent(name)
}

// A call is a request with its path read as dockerd's router reads it.
type call struct {
	*authorization.Request
	version, path string
	// withheld says that dockerd has kept the body to itself, as Docker 20.10 does a chunked one.
	withheld bool
}

var versionPrefix = regexp.MustCompile(`^/v[\d.]+`)

func callOf(req *authorization.Request) call {
	c := call{Request: req, withheld: len(req.RequestBody) == 0}
	if req.RequestMethod != http.MethodPost && req.RequestMethod != http.MethodDelete {
		return c
	}
	if u, err := url.ParseRequestURI(req.RequestURI); err == nil {
		prefix := versionPrefix.FindString(u.Path)
		c.version = strings.TrimPrefix(prefix, "/v")
		c.path = u.Path[len(prefix):]
	}
	return c
}

func (c call) createsNetwork() bool {
	return c.RequestMethod == http.MethodPost && c.path == "/networks/create"
}

// stopsPlugin returns the plugin that the call disables or removes.
func (c call) stopsPlugin() (reference string, ok bool) {
	reference, ok = strings.CutPrefix(c.path, "/plugins/")
	if ok && c.RequestMethod == http.MethodPost {
		return strings.CutSuffix(reference, "/disable")
	}
	return reference, ok
}

// inTime gives f the time for a verdict, even if f is stuck in the kernel or panics.
func inTime[T any](f func(context.Context) (T, error)) (none T, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), verdictTimeout)
	defer cancel()
	select {
	case r := <-job.Go(func() (T, error) { return f(ctx) }):
		return r.Value, r.Err
	case <-ctx.Done():
		return none, fmt.Errorf("there was no verdict within %v", verdictTimeout)
	}
}
