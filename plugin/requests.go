package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// dockerd's names for things.
const (
	localSpace  = "LocalDefault"
	globalSpace = "GlobalDefault"

	addressTypeOption = "RequestAddressType"
	gatewayType       = "com.docker.network.gateway"
	serialOption      = "com.docker.network.ipam.serial"
	endpointOption    = "com.docker.network.endpoint.name"
)

// requestPool finds out what kind of network asks. Tagged says that the call came by
// a managed plugin's own name, the only one that Swarm takes.
func (d *Driver) requestPool(r protocol.RequestPoolRequest, tagged bool) (none state.Handle, _ error) {
	if r.AddressSpace != localSpace && r.AddressSpace != globalSpace {
		return none, fmt.Errorf("address space %s is unknown; the request must name %s or %s", text.Quote(r.AddressSpace),
			localSpace, globalSpace)
	}
	if token, ok := r.Options[api.ChallengeOption]; ok {
		return none, d.challenge(repair.Token(token))
	}
	// Swarm keeps no options as null, and writes the options of its address requests into any others.
	// The docker command sends an empty object.
	_, serial := r.Options[serialOption]
	swarmsWords := r.Options == nil || serial
	delete(r.Options, addressTypeOption)
	req, err := ipam.ParseRequest(r.Pool, r.SubPool, r.V6, r.Options)
	// Swarm may have granted a subnet that it names, so no option may stand in the way of the pin.
	bare, _ := ipam.ParseRequest(r.Pool, r.SubPool, r.V6, nil)
	global := r.AddressSpace == globalSpace
	pinned := bare.Pin().Subnet.IsValid()
	switch {
	case pinned && global:
		return d.pinOverlay(bare)
	case pinned && swarmsWords && d.mayBeOverlay(bare, tagged):
		if err != nil {
			req = bare
		}
		return d.grantOnNode(req)
	case err != nil:
		return none, err
	case global:
		return d.grant(state.Cluster, req.AsOverlay(), (*ipam.Allocator).ChooseOverlay)
	}
	return d.grant(state.Local, req, (*ipam.Allocator).RequestPool)
}

// A decision is how the allocator answers a request for a subnet in one address space.
type decision func(*ipam.Allocator, ipam.Request, *ipam.Snapshot) (ipam.Grant, error)

// grant takes a snapshot of the host, has the allocator decide on it, and stores the result.
// It is the one place where MODE=warn bears on a request of dockerd's.
func (d *Driver) grant(space state.Space, req ipam.Request, decide decision) (state.Handle, error) {
	snap, err := d.snapshot(api.Asker{}, queryFor(req))
	if err != nil {
		return state.Handle{}, err
	}
	var overruled error
	attempt := func(a *ipam.Allocator) (ipam.Grant, error) {
		grant, refusal := decide(a, req, snap)
		if refusal == nil || errors.Is(refusal, ipam.ErrFirewallUnread) || d.enforces() {
			return grant, refusal
		}
		grant, err := decide(a, req, snap.Lenient())
		if err != nil && codes.Of(err) == codes.Of(refusal) {
			return grant, refusal // Its advice is safe.
		}
		overruled = refusal
		return grant, err
	}
	grant, err := transact(d, attempt)
	if errors.Is(err, ipam.ErrFirewallUnread) {
		overruled = nil
		snap.Firewall = routes.ReadFirewall()
		grant, err = transact(d, attempt)
	}
	if err != nil {
		return state.Handle{}, err
	}
	return d.granted(space, grant, overruled), nil
}

// enforces reports whether refusals are acted on, as they are unless MODE is warn.
func (d *Driver) enforces() bool {
	return d.config.Load().Mode != settings.Warn
}

// granted logs a subnet that is given out. Overruled is the refusal that MODE=warn has set aside, if there is one.
func (d *Driver) granted(space state.Space, grant ipam.Grant, overruled error) state.Handle {
	log := d.log.WithFields(logrus.Fields{"pool": grant.ID.GrantID, "reason": grant.Reason})
	switch {
	case overruled != nil:
		code := codes.Of(overruled)
		log.WithFields(logrus.Fields{"code": code, "reason": "MODE is warn"}).Warn("would refuse: " + overruled.Error())
		d.activity.refused(code, true)
	case len(grant.Warnings) > 0:
		log.Warn("subnet given out, but " + strings.Join(grant.Warnings, "; "))
	default:
		log.Info("subnet given out")
	}
	if space == state.Cluster {
		d.sampler.Kick() // An overlay changes nothing on the host, and may collide all the same.
	}
	return state.Handle{Space: space, PoolID: grant.ID}
}

// pinOverlay needs no snapshot, since a new leader's replay must never be refused.
func (d *Driver) pinOverlay(req ipam.Request) (state.Handle, error) {
	id, err := transact(d, func(a *ipam.Allocator) (state.PoolID, error) { return a.PinOverlay(req) })
	if err != nil {
		return state.Handle{}, err
	}
	return d.granted(state.Cluster, ipam.Grant{ID: id, Reason: "an overlay's, asked for by value"}, nil), nil
}

// releasePool takes a subnet back. One that is unknown is no error.
func (d *Driver) releasePool(r protocol.ReleasePoolRequest) (none api.None, _ error) {
	pool, err := releasedPool(r.PoolID)
	if err != nil {
		return none, err
	}
	d.noteReturned(pool)
	var unused bool
	onHost := &host.Snapshot{} // Without the real one, a good block is passed over for a while.
	_ = d.do(func(a *ipam.Allocator) { unused = a.Unused(pool.PoolID) })
	if unused {
		interfaces, _ := d.tracker.Interfaces()
		onHost = cmp.Or(interfaces, onHost)
	}
	return none, d.release("subnet", d.log.WithField("pool", pool.GrantID), func(a *ipam.Allocator) bool {
		if pool.Space == state.Cluster {
			return a.ReleaseOverlay(pool.PoolID)
		}
		return !pool.Unrecorded() && a.ReleasePool(pool.PoolID, onHost.Addresses)
	})
}

func (d *Driver) release(what string, log logrus.FieldLogger, release func(*ipam.Allocator) bool) error {
	var known bool
	switch err := d.do(func(a *ipam.Allocator) { known = release(a) }); {
	case err != nil:
		// dockerd does not ask twice.
		return fmt.Errorf("%w; the %s stays reserved until you run 'safe-ipam repair'", err, what)
	case known:
		log.Info(what + " released")
	default:
		log.Info(what + " was not held, so there is nothing to release")
	}
	return nil
}

// releasedPool reads the id in a release. One that was never ours is merely
// unknown, and releasing something unknown succeeds.
func releasedPool(s string) (state.Handle, error) {
	if s == "" {
		return state.Handle{}, errors.New("the request has no PoolID, so nothing was released")
	}
	id, _ := state.ParseHandle(s)
	return id, nil
}

// requestAddress gives out an address. It needs no snapshot, and so never waits for the kernel.
func (d *Driver) requestAddress(r protocol.RequestAddressRequest) (none protocol.RequestAddressResponse, _ error) {
	pool, err := state.ParseHandle(r.PoolID)
	if err != nil {
		return none, fmt.Errorf("%w; if another IPAM driver of this name made the network, create it again, or else run 'safe-ipam repair'",
			err)
	}
	req := state.AddressRequest{
		Pool:    pool.PoolID,
		Gateway: r.Options[addressTypeOption] == gatewayType,
		Serial:  r.Options[serialOption] == "true",
	}
	if r.Address != "" {
		if req.Addr, err = parseAddress(r.Address); err != nil {
			return none, err
		}
	}
	log := d.log.WithField("pool", pool.GrantID)
	if endpoint, named := r.Options[endpointOption]; named { // A name can change, so it serves only the log.
		req.Endpoint = true
		log = log.WithField("endpoint", endpoint)
	}
	if pool.Unrecorded() && req.Gateway && req.Addr.IsValid() {
		return protocol.RequestAddressResponse{Address: d.standInGateway(pool.GrantID).String()}, nil
	}
	var addr netip.Addr
	switch pool.Space {
	case state.Cluster:
		addr, err = d.overlayAddress(req, log)
	case state.Node:
		addr, err = d.nodeAddress(pool, req, log)
	default:
		addr, err = d.localAddress(req, log)
	}
	return protocol.RequestAddressResponse{Address: netip.PrefixFrom(addr, pool.Subnet.Bits()).String()}, err
}

func (d *Driver) localAddress(req state.AddressRequest, log *logrus.Entry) (netip.Addr, error) {
	var reason string
	addr, err := transact(d, func(a *ipam.Allocator) (addr netip.Addr, err error) {
		addr, reason, err = a.RequestAddress(req)
		d.activity.given(addr)
		if err == nil && !req.Gateway && d.cfg.Announce != nil && a.IsBridged(req.Pool) {
			d.cfg.Announce(addr)
		}
		return addr, err
	})
	log = log.WithFields(logrus.Fields{"address": addr, "reason": reason})
	if err == nil && req.Gateway {
		log.Info("gateway given out")
	} else if err == nil {
		log.Info("address given out")
	}
	return addr, err
}

func (d *Driver) overlayAddress(req state.AddressRequest, log *logrus.Entry) (netip.Addr, error) {
	addr, err := transact(d, func(a *ipam.Allocator) (netip.Addr, error) { return a.RequestOverlayAddress(req) })
	level := logrus.InfoLevel
	if req.Addr.IsValid() {
		level = logrus.DebugLevel // A replay would flood the log.
	}
	if err == nil {
		log.WithField("address", addr).Log(level, "overlay address given out")
	}
	return addr, err
}

// releaseAddress takes an address back. One that is unknown is no error.
func (d *Driver) releaseAddress(r protocol.ReleaseAddressRequest) (none api.None, _ error) {
	pool, err := releasedPool(r.PoolID)
	if err != nil {
		return none, err
	}
	addr, err := parseAddress(r.Address)
	if err != nil {
		return none, err
	}
	return none, d.release("address", d.log.WithFields(logrus.Fields{"pool": pool.GrantID, "address": addr}), func(a *ipam.Allocator) bool {
		if pool.Space == state.Cluster {
			return a.ReleaseOverlayAddress(pool.PoolID, addr)
		}
		return !pool.Unrecorded() && a.ReleaseAddress(pool.PoolID, addr)
	})
}

func parseAddress(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(s)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%s is not an IP address, such as 10.72.0.2", text.Quote(s))
	}
	return addr.Unmap(), nil
}
