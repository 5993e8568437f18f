// Package routes reads the host's network state from the kernel into plain
// netip values. It changes nothing and sends no packet.
//
// The large dumps are parsed here from raw netlink messages. The library's own
// listings need gigabytes for a million routes, and omit nexthop objects and
// the action of a rule.
package routes

import (
	"fmt"

	"safe-ipam/internal/host"
)

// Read takes a fresh snapshot of the host. It fails if addresses or routes
// cannot be read, for an empty table would make every subnet look free. Any
// other source is skipped, and the snapshot says so.
func Read(focus host.Focus, history *host.History) (*host.Snapshot, error) {
	return retry(func() (*host.Snapshot, error) { return read(focus, history, dumpRoutes) })
}

// ReadAssuming is Read with the given routes in place of the routing table,
// which can take a second to list.
func ReadAssuming(table []host.Route, focus host.Focus, history *host.History) (*host.Snapshot, error) {
	return read(focus, history, func(yield func(*host.Route)) error {
		for i := range table {
			yield(&table[i])
		}
		return nil
	})
}

func read(focus host.Focus, history *host.History, table func(func(*host.Route)) error) (*host.Snapshot, error) {
	survey := host.NewSurvey(focus, history)
	addrs, err := retry(listAddresses)
	if err != nil {
		return nil, fmt.Errorf("cannot read the host's addresses: %w", err)
	}
	links, err := listLinks()
	if err != nil {
		return nil, fmt.Errorf("cannot read the host's interfaces: %w", err)
	}
	survey.Interfaces(links, addrs)

	if err := surveyRules(survey); err != nil {
		survey.Skip("policy rules", err)
	}
	if err := table(survey.Route); err != nil {
		return nil, fmt.Errorf("cannot read the host's routes: %w", err)
	}
	if err := surveyIPsec(survey); err != nil {
		survey.Skip("IPsec policies", err)
	}
	if err := surveyResolvers(survey); err != nil {
		survey.Skip("name servers", err)
	}
	if sockets, err := Sockets(); err != nil {
		survey.Skip("sockets", err)
	} else {
		survey.Sockets(sockets)
	}
	return survey.Snapshot(), nil
}
