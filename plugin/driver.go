package plugin

import (
	"cmp"
	"errors"
	"hash/fnv"
	"io"
	"net/netip"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/site"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/state"
	"safe-ipam/plugin/store"
	"safe-ipam/routes"
)

// Config says what a Driver is to be.
type Config struct {
	Deployment api.Deployment
	Start      settings.Start
	// StateDir is where the state is kept. If it is empty, none is.
	StateDir string
	// Inherited is where an upgrade leaves the state of the plugin that it replaced.
	Inherited string
	// Socket must be free, or Serve fails.
	Socket string
	// Alias is a managed plugin's second socket, and is taken as soon as it is free. dockerd knows such
	// a plugin only by its tagged name, and looks up the bare one in the host's plugin directory.
	Alias string
	// Former is where the plugin that this one has replaced listened, and where dockerd goes
	// on trying the calls that it made meanwhile.
	Former string
	// Announce is called, if it is set, with each address for a container on a bridge. It must not wait.
	Announce func(netip.Addr)
	// The rest is passed on in each api.Activity.
	Version, Installation string
}

// A Driver answers dockerd, the agent and the command line. It is safe for concurrent use.
type Driver struct {
	cfg       Config
	log       *logrus.Logger
	tracker   *routes.Tracker
	sampler   *sampler
	loader    *site.Loader
	activity  *activity
	agent     agentNews
	confirmed atomic.Pointer[confirmation]
	config    atomic.Pointer[configuration] // replaced only under mu
	// answering is held for reading from a request's decision until its reply is
	// sent, so that stopping never loses the reply to something stored.
	answering sync.RWMutex
	draining  atomic.Bool // It is about to stop.

	mu        sync.Mutex      // guards all below, and is never held while the host is read
	store     *store.Store    // nil until first needed, and after a failed write
	alloc     *ipam.Allocator // nil when it must be loaded again
	meta      state.Meta      // as it is stored
	unwritten error           // the refusal of the last failed write, until the disk is seen to have room
	closed    bool
}

// New returns a driver. It touches nothing yet, so that the caller can listen first.
func New(cfg Config, log *logrus.Logger) *Driver {
	d := &Driver{cfg: cfg, log: log, tracker: routes.NewTracker(), loader: site.NewLoader(), activity: newActivity()}
	d.sampler = newSampler(d)
	d.configure(settings.Record{}.StartedWith(cfg.Start.Values), false)
	return d
}

// StandIn returns a driver with no state and no log, for whoever cannot reach the real one.
// Former holds the subnets of container networks that are known to have come and gone.
func StandIn(start settings.Start, files settings.Files, former ...netip.Prefix) *Driver {
	log := logrus.New()
	log.SetOutput(io.Discard)
	d := New(Config{Start: start}, log)
	d.configure(settings.Record{Stored: d.config.Load().record.Stored, Files: files}, false)
	d.tracker.Existed(former...)
	return d
}

// transact runs f on the allocator, under the lock, and stores what it has changed.
//
// After a failed write or a panic, memory and disk may differ, so the state is
// loaded afresh. The same retry brings the plugin back when a full disk has room
// again, or another instance lets go of the directory.
func transact[T any](d *Driver, f func(*ipam.Allocator) (T, error)) (none T, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return none, codes.Refuse(codes.Unavailable, "safe-ipam is stopping; try again")
	}
	sound := false
	defer func() {
		if !sound {
			d.unload()
		}
	}()
	if d.alloc == nil {
		if err := d.load(); err != nil {
			return none, err
		}
	}
	answer, refusal := f(d.alloc)
	for _, change := range d.alloc.Changes() {
		if err := d.commit(change); err != nil {
			return none, err
		}
	}
	sound = codes.Of(refusal) != codes.BadState
	return answer, refusal
}

// do is transact for what cannot be refused.
func (d *Driver) do(f func(*ipam.Allocator)) error {
	_, err := transact(d, func(a *ipam.Allocator) (struct{}, error) {
		f(a)
		return struct{}{}, nil
	})
	return err
}

// commit stores a change of the allocator's. It adds the tracker's former subnets, so
// that a release is never stored without the means to know its connections.
func (d *Driver) commit(change state.Change) error {
	for _, g := range change.Delete.Grants {
		if g.Bridged() {
			d.tracker.Existed(g.ID.Subnet)
			d.sampler.Kick()
		}
	}
	meta := *cmp.Or(change.Put.Meta, &d.meta)
	if change.Overlays.Empty() {
		meta.Former = d.tracker.Former()
	}
	if change.Put.Meta != nil || !slices.Equal(meta.Former, d.meta.Former) {
		change.Put.Meta = &meta
	}
	if change.Empty() {
		return nil
	}
	if err := d.write(func() error { return d.store.Commit(change) }); err != nil {
		return err
	}
	if len(change.Put.Hints)+len(change.Delete.Hints) > 0 || meta.SetAside != d.meta.SetAside {
		d.activity.revise()
	}
	d.meta = meta
	return nil
}

// write is the only way to the state's files. A stand-in has none, and writes nothing. The caller holds the lock.
func (d *Driver) write(commit func() error) error {
	if d.store == nil {
		return nil
	}
	err := d.restoreFiles()
	if err == nil {
		err = commit()
	}
	if err == nil {
		return nil
	}
	d.unwritten = codes.Refuse(codes.BadState, "safe-ipam cannot write its state, so nothing was changed: %v%s", err, diskAdvice(err))
	return d.unwritten
}

func (d *Driver) load() error {
	if d.cfg.StateDir == "" {
		d.alloc = ipam.New(state.Records{}, currentBoot(), time.Now)
		return nil
	}
	records, err := d.openStore()
	if err != nil {
		return codes.Refuse(codes.BadState, "safe-ipam cannot open its state: %v%s", err, diskAdvice(err))
	}
	d.meta = *cmp.Or(records.Meta, &state.Meta{})
	d.tracker.Existed(d.meta.Former...)
	d.startWith(d.cfg.Start.Values, settings.Record{
		Stored: *cmp.Or(records.Settings, &settings.Stored{}),
		Files:  *cmp.Or(records.Files, &settings.Files{}),
	})
	if d.cfg.Deployment.SeesHostFiles() { // The files are in force from the first request.
		if _, err := site.NewLoader().Load(d.config.Load().record, d.takeFiles); err != nil {
			d.log.Warn(err)
		}
	}
	d.alloc = ipam.New(records.Records, currentBoot(), time.Now)
	if len(records.Leases)+len(records.Overlays.Events) > manyRecords {
		go debug.FreeOSMemory()
	}
	return nil
}

// openStore opens the state's files, and logs any damage.
func (d *Driver) openStore() (records store.Records, err error) {
	if err := store.Inherit(d.cfg.StateDir, d.cfg.Inherited); err != nil {
		return records, err
	}
	if d.store, records, err = store.Open(d.cfg.StateDir); err != nil {
		return records, err
	}
	if damage := d.store.Damage; damage != nil {
		d.log.WithError(damage).Errorf("%s, so existing networks get no addresses until you run 'safe-ipam repair'", records.Meta.Loss())
	}
	if damage := d.store.JournalDamage; damage != nil {
		d.log.WithError(damage).Warn("the record of overlays is lost, which matters only if this node leads a Swarm " +
			"and has not just booted; 'safe-ipam status' says so")
	}
	return records, nil
}

// restoreFiles writes the state again if someone has deleted it. The caller holds the lock.
func (d *Driver) restoreFiles() error {
	if d.store == nil {
		return nil
	}
	restored, err := d.store.Restore()
	if restored && err == nil {
		d.log.Warn("a file of the state was deleted or replaced while the driver ran, and is written again")
	}
	return err
}

// writeProblem returns why the state could not be written, for as long as that lasts.
func (d *Driver) writeProblem() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.unwritten != nil && d.store != nil && d.store.CheckRoom() == nil {
		d.unwritten = nil
	}
	return d.unwritten
}

func (d *Driver) unload() {
	if d.store != nil {
		if err := errors.Join(d.restoreFiles(), d.store.Close()); err != nil {
			d.log.WithError(err).Warn("cannot close the state file")
		}
	}
	d.store, d.alloc = nil, nil
}

// Close waits for the replies that are due, and releases the state. Later requests are refused.
func (d *Driver) Close() {
	d.answering.Lock()
	defer d.answering.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.unload()
}

func diskAdvice(err error) string {
	if !errors.As(err, new(*os.PathError)) && !errors.As(err, new(*os.LinkError)) {
		return ""
	}
	return "; make sure that the disk has room and is writable, then try again"
}

func currentBoot() state.Boot {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return 0
	}
	h := fnv.New64a()
	_, _ = h.Write(id)
	return state.Boot(h.Sum64())
}
