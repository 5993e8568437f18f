package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"safe-ipam/internal/agent/metrics"
	"safe-ipam/internal/agent/rescue"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/job"
	"safe-ipam/internal/move"
	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

const (
	// rescueSettle lets a new lease or a new network be set up whole before it is judged.
	rescueSettle = time.Second / 4
	// nameServerLag is how long after a new default route the name servers are read again.
	// They come with it, but the kernel does not announce them.
	nameServerLag = time.Second
	// dockerdCheckTime is left to dockerd, which checks an address just after it has added it, and does not start if
	// the address of docker0 is gone.
	dockerdCheckTime = time.Second / 4
	// enginePatience is how long a rescue waits for dockerd's list of networks.
	enginePatience = time.Second
)

// A rescuer isolates the bridges that cut the host off, and gives them their addresses back.
type rescuer struct {
	*protector
	watcher  routes.Watcher
	defaults []host.DefaultRoute // as last seen
	// answering holds the name servers that have answered on a bridge, as a virtual address that containers share does.
	answering []netip.Addr
}

func (r *rescuer) run(ctx context.Context) {
	r.watcher.Run(ctx, r.look, func(err error) {
		r.log.Errorf("the default gateway may not be rescued: %v; see 'safe-ipam doctor'", err)
	})
}

func (r *rescuer) look(ctx context.Context) error {
	r.steering.Kick()
	snap, err := r.watcher.Tracker.Snapshot(host.Query{})
	if err != nil {
		return err
	}
	if !slices.Equal(snap.Defaults, r.defaults) {
		r.defaults = snap.Defaults
		r.watcher.KickAfter(nameServerLag)
	}
	nameServers := routes.NameServersInUse()
	suspects := rescue.Suspects(snap, nameServers)
	r.hasSuspects.Store(len(suspects) > 0)
	if len(suspects) == 0 {
		r.enforcer.permits(metrics.Rescue) // Nothing calls for a rescue any more.
		return nil
	}
	egress, err := routes.ReadEgress(snap, nameServers)
	if err != nil {
		return err
	}
	return r.judge(ctx, rescue.Site{Egress: egress, Addresses: snap.Addresses}, suspects, nameServers)
}

// judge isolates and restores. It asks dockerd, and then the bridges, only if the host alone speaks against a suspect.
func (r *rescuer) judge(ctx context.Context, site rescue.Site, suspects []rescue.Bridge, nameServers []netip.Addr) error {
	isolate, restore := site.Decide(suspects)
	var networks docker.Networks
	isIsolated := func(b rescue.Bridge) bool { return b.Withheld.IsValid() }
	if len(isolate) > 0 || slices.ContainsFunc(suspects, isIsolated) {
		networks = r.networks(ctx)
		site.Servers = r.possibleServers(networks)
		site.ServersUnknown = networks == nil
		isolate, _ = site.Decide(suspects)
		site.Servers = append(site.Servers, r.askBridges(isolate, nameServers)...)
		isolate, restore = site.Decide(suspects)
	}
	// A bridge with a name of its own and no container looks like any other.
	isolate = slices.DeleteFunc(isolate, func(b rescue.Bridge) bool { return !b.Dockers && len(networks.On(b.Name)) == 0 })
	return errors.Join(r.isolate(ctx, isolate, networks), r.restore(restore))
}

// askBridges returns the name servers that answer on a bridge which is about to be isolated for hiding them.
func (r *rescuer) askBridges(bridges []rescue.Bridge, nameServers []netip.Addr) (found []netip.Addr) {
	for _, b := range bridges {
		if !b.HidesNameServers {
			continue
		}
		if i := slices.IndexFunc(nameServers, b.Answers); i >= 0 {
			found = append(found, nameServers[i])
		}
	}
	r.answering = append(r.answering, found...)
	return found
}

// networks returns dockerd's networks, or else the networks of the last audit. It returns nil if there has been none.
func (r *rescuer) networks(ctx context.Context) docker.Networks {
	if engine := r.view.engine(); engine != nil {
		briefly, cancel := context.WithTimeout(ctx, enginePatience)
		defer cancel()
		if now, err := engine.Networks(briefly); err == nil {
			return now
		}
	}
	return r.view.report().Seen
}

// possibleServers returns the addresses at which a container may be the host's name server, now or when it runs again.
func (r *rescuer) possibleServers(networks docker.Networks) []netip.Addr {
	servers := slices.Concat(r.view.nameServers(), r.answering)
	for _, n := range networks {
		servers = append(servers, n.Addresses()...)
		servers = append(servers, n.LikelyNextAddresses()...)
	}
	return servers
}

func (r *rescuer) isolate(ctx context.Context, bridges []rescue.Bridge, networks docker.Networks) (failure error) {
	var targets []string
	for _, b := range bridges {
		targets = append(targets, fmt.Sprintf("%s, by taking the address %s off %s", b.Harm, b.Address, b.Name))
	}
	if !r.enforcer.permits(metrics.Rescue, targets...) || len(bridges) == 0 {
		return nil
	}
	job.Sleep(ctx, dockerdCheckTime)
	if ctx.Err() != nil {
		return nil
	}
	for _, b := range bridges {
		if err := b.Isolate(); err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		r.log.WithField("bridge", b.Name).Errorf("the address %s has cut off %s, and is taken off the host; %s", b.Address, b.Harm,
			r.outlook(b.Name, networks.On(b.Name)))
	}
	return failure
}

// outlook says how an isolated bridge's containers get back on the air. It has no network if dockerd has not said.
func (r *rescuer) outlook(bridge string, networks docker.Networks) string {
	const until = "its containers reach nothing outside until "
	switch {
	case bridge == host.DefaultBridge || bridge == host.SwarmBridge:
		return until + "'sudo safe-ipam protect --yes --restart' gives it another subnet"
	case len(networks) == 0 || move.Movable(networks[0]) != nil:
		return until + "it has another subnet; 'safe-ipam doctor' says how"
	case r.mover.currentScope() == movesNone:
		return until + "'" + move.Command("", networks[0].Name) + "' is run"
	}
	return "network " + networks[0].Name + " is moved in a few seconds, or this log says why not"
}

func (r *rescuer) restore(bridges []rescue.Bridge) (failure error) {
	for _, b := range bridges {
		if err := b.Restore(); err != nil {
			failure = errors.Join(failure, err)
			continue
		}
		r.log.WithField("bridge", b.Name).Infof("the address %s is in nobody's way any more, and is given back", b.Address)
	}
	return failure
}
