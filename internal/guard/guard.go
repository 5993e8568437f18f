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
	"net/netip"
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
	"safe-ipam/internal/settings"
	"safe-ipam/internal/steering"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

const (
	// verdictTimeout is the longest that a call waits for a verdict.
	verdictTimeout = 2 * time.Second
	// engineTimeout is the part of that which may go on a question to the engine.
	engineTimeout = verdictTimeout / 4
)

// Config is what a Guard needs from the world.
type Config struct {
	Engine    *docker.Client
	Authorize func(context.Context, api.ForeignRequest) (api.Verdict, error)
	// WouldSteer hears of the ranges that are not steered around because MODE is warn, or that there are none.
	WouldSteer func([]netip.Prefix)
	// Managed says that it runs as a managed plugin, which the engine could disable.
	Managed bool
	// Standing says that the steering routes which it finds are to stand, until KeepSteering is called.
	Standing bool
	Log      logrus.FieldLogger
}

// A Guard is safe for concurrent use.
type Guard struct {
	cfg     Config
	creates *creates
	stops   stops
	pools   atomic.Pointer[[]settings.Pool] // the engine's; nil unless it has been asked since its start
	scarce  atomic.Bool                     // as of the last KeepSteering

	calls, callsWhenIdle atomic.Uint64
	steered, unjudged    atomic.Uint64
	wasActive            bool // as of the last Observe
}

// New returns a guard, which takes over any steering routes that there are.
func New(cfg Config) *Guard {
	return &Guard{cfg: cfg, creates: newCreates(cfg.Log, cfg.Standing)}
}

// KeepSteering has steering routes stand between creates, as the host is now, or else has none stand.
func (g *Guard) KeepSteering(ctx context.Context, stand bool, existing docker.Networks) (err error) {
	var verdict api.Verdict
	if stand {
		verdict, err = g.cfg.Authorize(ctx, api.ForeignRequest{Automatic: &api.BuiltInRequest{Pools: g.enginePools(ctx), Taken: taken(existing), Standing: true}})
	}
	if err != nil {
		return err
	}
	if verdict.Unenforced {
		g.cfg.WouldSteer(verdict.Avoid)
		verdict.Avoid = nil
	}
	g.scarce.Store(verdict.Scarce)
	return g.creates.keep(verdict)
}

// FollowBridges does what cannot wait when a bridge comes up, until ctx ends. It puts the standing routes on a new
// docker0, and calls steer after each new network while Docker has only a few blocks open.
func (g *Guard) FollowBridges(ctx context.Context, steer func()) {
	steering.WatchBridges(ctx, func(name string) {
		if name == host.DefaultBridge {
			if err := g.creates.restore(); err != nil {
				g.cfg.Log.Warn(err)
			}
		}
		if g.scarce.Load() {
			steer()
		}
	})
}

// Close removes the steering routes, or leaves the standing ones for the next guard.
func (g *Guard) Close(leaveStanding bool) {
	g.creates.shut(leaveStanding)
}

// Connected notes one run of the engine, until lost is called. It keeps that run's pools, if they are given.
// Asking for them is slow, and the reload that turns the guard on hides them.
func (g *Guard) Connected(pools *[]settings.Pool) (lost func()) {
	g.pools.Store(pools)
	g.creates.setConnected(true)
	return func() {
		g.pools.Store(nil)
		g.creates.setConnected(false)
	}
}

// Observe runs calls, which must reach the engine or fail, and learns from them whether the
// guard is still in force. The engine drops one without a word. Its runs must not overlap.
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
	// Active says that the engine's calls pass through it.
	Active            bool
	Steered, Unjudged uint64
}

// Counts returns them.
func (g *Guard) Counts() Counts {
	return Counts{Active: g.calls.Load() != g.callsWhenIdle.Load(), Steered: g.steered.Load(), Unjudged: g.unjudged.Load()}
}

// Serve answers the engine until l is closed. It never drops an idle connection, since a
// call that meets a closing one is delayed, and then sent again without its body.
func (g *Guard) Serve(l net.Listener) error {
	h := sdk.NewHandler(fmt.Sprintf(`{"Implements": [%q]}`, authorization.AuthZApiImplements))
	h.HandleFunc("/"+authorization.AuthZApiRequest, answering(g.before))
	h.HandleFunc("/"+authorization.AuthZApiResponse, answering(g.afterCreate))
	return h.Serve(l)
}

// answering stands in for the library's handler, which fails the user's call when the
// engine's is empty, as it is when the engine tries again after a crash of the plugin.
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
	if plugin, ok := c.stopsPlugin(); ok && g.cfg.Managed && g.isAgent(plugin) {
		return "this plugin is the guard, and dockerd would not start again without it; run 'sudo safe-ipam guard off' first"
	}
	return ""
}

func (g *Guard) showItself() string {
	const answer = "the guard is in force"
	if pools := g.pools.Load(); pools != nil && len(*pools) == 0 {
		return api.Refuse(api.PoolsUnknown, answer+", and does not know Docker's address pools").Tagged()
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

// A call is a request with its path read as the engine's router reads it.
type call struct {
	*authorization.Request
	version, path string
	// withheld says that the engine has kept the body to itself, as Docker 20.10 does a chunked one.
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
		c.version, c.path = strings.TrimPrefix(prefix, "/v"), u.Path[len(prefix):]
	}
	return c
}

func (c call) createsNetwork() bool {
	return c.RequestMethod == http.MethodPost && c.path == "/networks/create"
}

// stopsPlugin returns the plugin that the call disables or removes.
func (c call) stopsPlugin() (reference string, ok bool) {
	if reference, ok = strings.CutPrefix(c.path, "/plugins/"); ok && c.RequestMethod == http.MethodPost {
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
