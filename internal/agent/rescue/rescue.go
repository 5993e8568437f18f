// Package rescue gives the host its default gateway back when a Docker bridge has taken it, by taking
// that bridge's address off the host. The bridge goes on switching between its containers.
package rescue

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/routes"
	"safe-ipam/routes/host"
)

// A Bridge is one with one of its addresses.
type Bridge struct {
	host.Link
	Address netip.Prefix
	// Gateway is the one that it has taken.
	Gateway host.Obstacle
	// Dockers says that the host alone shows it to be Docker's.
	Dockers bool
}

// Culprits returns the bridges that keep packets for a default gateway on the host. One whose subnet holds
// the gateway, but loses to the LAN's own route, is none. Nor is any that is the host's own way to a network.
func Culprits(snap *host.Snapshot) (found []Bridge, _ error) {
	for _, own := range snap.Addresses {
		for _, gateway := range gatewaysIn(snap, own.Subnet) {
			i := slices.IndexFunc(snap.Links, func(l host.Link) bool { return l.Name == own.Link })
			if i < 0 || host.LinkLocal6(own.Addr) || !routes.ServesOnlyContainers(snap, snap.Links[i]) {
				break
			}
			way, err := routes.Lookup(snap.Links, netip.Addr{}, gateway.Prefix.Addr())
			if err != nil {
				return nil, err
			}
			if own.Addr == gateway.Prefix.Addr() || way.Link == own.Link {
				found = append(found, Bridge{snap.Links[i], netip.PrefixFrom(own.Addr, own.Subnet.Bits()), gateway, own.Container || snap.Links[i].Withheld.IsValid()})
				break
			}
		}
	}
	return found, nil
}

// Harmless returns the isolated bridges that could have their addresses back, as when a laptop has gone to another
// network. A host that has no gateway at all may be between two leases on the same one.
func Harmless(snap *host.Snapshot) (found []Bridge) {
	for _, l := range snap.Links {
		subnet := l.Withheld.Masked()
		if subnet.IsValid() && gatewaysIn(snap, netip.PrefixFrom(subnet.Addr(), 0).Masked()) != nil && gatewaysIn(snap, subnet) == nil &&
			!slices.ContainsFunc(snap.Addresses, func(own host.Address) bool { return own.Link != l.Name && own.Subnet.Overlaps(subnet) }) {
			found = append(found, Bridge{Link: l, Address: l.Withheld})
		}
	}
	return found
}

func gatewaysIn(snap *host.Snapshot, subnet netip.Prefix) (found []host.Obstacle) {
	for _, o := range snap.Obstacles {
		if o.Kind == host.KindGateway && subnet.Contains(o.Prefix.Addr()) {
			found = append(found, o)
		}
	}
	return found
}

// Isolate takes the address off the host. It marks the bridge first, so that none is isolated without a trace.
func (b Bridge) Isolate() error {
	err := netlink.LinkSetAlias(b.device(), routes.WithheldMark+b.Address.String())
	if err == nil {
		err = netlink.AddrDel(b.device(), b.addr())
	}
	return b.explain("taking", err, unix.EADDRNOTAVAIL)
}

// Restore undoes Isolate.
func (b Bridge) Restore() error {
	if err := b.explain("giving back", netlink.AddrAdd(b.device(), b.addr()), unix.EEXIST); err != nil {
		return err
	}
	return b.explain("giving back", netlink.LinkSetAlias(b.device(), ""), unix.ENODEV)
}

func (b Bridge) device() netlink.Link {
	return &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Index: b.Index, Name: b.Name}}
}

func (b Bridge) addr() *netlink.Addr {
	ip := netipx.PrefixIPNet(b.Address)
	ip.IP = b.Address.Addr().AsSlice()
	return &netlink.Addr{IPNet: ip}
}

// explain words a failure. It is none if the work is done already, or the bridge has gone.
func (b Bridge) explain(doing string, err, done error) error {
	if err == nil || errors.Is(err, done) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("%s the address %s of %s: %w", doing, b.Address, b.Name, err)
}
