// Package routes reads the host's network state from the kernel into plain
// netip values. It changes nothing, keeps nothing and sends no packet.
//
// The large dumps are parsed here from raw netlink messages. The library's own
// listings need gigabytes for a million routes, and omit nexthop objects and
// the action of a rule.
package routes

import (
	"fmt"

	"safe-ipam/internal/host"
)

// Read takes a fresh reading of the host. It fails if addresses or routes cannot
// be read, for an empty table would make every subnet look free. Any other
// source is skipped, and the reading says so.
func Read(focus host.Focus) (*host.Reading, error) {
	return retry(func() (*host.Reading, error) { return read(focus) })
}

// Snapshot is Read for a program that keeps no tracker.
func Snapshot(focus host.Focus, known host.Known) (*host.Snapshot, error) {
	reading, err := Read(focus)
	if err != nil {
		return nil, err
	}
	return host.NewTracker().Classify(reading, known), nil
}

// Interfaces is a Snapshot of those alone, which costs little however many routes there are.
func Interfaces() (*host.Snapshot, error) {
	reading := host.NewReading(host.Focus{})
	if err := ReadInterfaces(reading); err != nil {
		return nil, err
	}
	return host.NewTracker().Classify(reading, host.Known{}), nil
}

func read(focus host.Focus) (*host.Reading, error) {
	reading := host.NewReading(focus)
	if err := ReadInterfaces(reading); err != nil {
		return nil, err
	}
	reading.Skip("policy rules", readRules(reading))
	if err := dumpRoutes(reading.Route); err != nil {
		return nil, fmt.Errorf("cannot read the host's routes: %w", err)
	}
	reading.Skip("IPsec policies", readIPsec(reading))
	reading.Skip("name servers", readResolvers(reading))
	reading.Sockets(Sockets())
	return reading, nil
}

// ReadInterfaces is the first step of Read: the links and their addresses.
func ReadInterfaces(reading *host.Reading) error {
	addrs, err := Addresses()
	if err != nil {
		return err
	}
	links, err := listLinks()
	if err != nil {
		return fmt.Errorf("cannot read the host's interfaces: %w", err)
	}
	reading.Interfaces(links, addrs)
	return nil
}

// Addresses lists the addresses of all links.
func Addresses() ([]host.LinkAddress, error) {
	addrs, err := retry(listAddresses)
	if err != nil {
		return nil, fmt.Errorf("cannot read the host's addresses: %w", err)
	}
	return addrs, nil
}
