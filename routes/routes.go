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

// ReadInterfaces is Read for the links and their addresses alone.
func ReadInterfaces(focus host.Focus) (*host.Reading, error) {
	reading := host.NewReading(focus)
	addrs, err := retry(listAddresses)
	if err != nil {
		return nil, fmt.Errorf("cannot read the host's addresses: %w", err)
	}
	links, err := listLinks()
	if err != nil {
		return nil, fmt.Errorf("cannot read the host's interfaces: %w", err)
	}
	reading.Interfaces(links, addrs)
	return reading, nil
}

func read(focus host.Focus) (*host.Reading, error) {
	reading, err := ReadInterfaces(focus)
	if err != nil {
		return nil, err
	}
	if err := readRules(reading); err != nil {
		reading.Skip("policy rules", err)
	}
	if err := dumpRoutes(reading.Route); err != nil {
		return nil, fmt.Errorf("cannot read the host's routes: %w", err)
	}
	if err := readIPsec(reading); err != nil {
		reading.Skip("IPsec policies", err)
	}
	if err := readResolvers(reading); err != nil {
		reading.Skip("name servers", err)
	}
	sockets, err := Sockets()
	if err != nil {
		reading.Skip("sockets", err)
	}
	reading.Sockets(sockets)
	return reading, nil
}
