// Package rescue gives the host back its default gateway or its name servers when a Docker bridge has taken them,
// by taking that bridge's address off the host. The bridge goes on switching between its containers.
package rescue

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"safe-ipam/routes"
)

// answerTime is how long a container may take to answer ARP or neighbour discovery. It takes microseconds.
const answerTime = 100 * time.Millisecond

// Answers has the kernel look for an address on the bridge, and reports whether anything there has it.
// If that cannot be told, something may.
func (b Bridge) Answers(addr netip.Addr) bool {
	if err := netlink.NeighSet(&netlink.Neigh{LinkIndex: b.Index, IP: addr.AsSlice(), Flags: netlink.NTF_USE}); err != nil {
		return true
	}
	time.Sleep(answerTime)
	neighbours, err := routes.Neighbours()
	return err != nil || slices.Contains(neighbours, routes.Neighbour{Addr: addr, Link: b.Index, Answered: true})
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
