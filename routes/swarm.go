package routes

import (
	"net/netip"
	"slices"
)

// FollowsLeader reports whether another node may lead a Swarm that this host is in. It is
// so unless it is plainly in none, or is the only manager of its own.
func FollowsLeader() bool {
	const (
		managerPort = 2377 // unless --listen-addr gives another
		gossipPort  = 7946 // always
	)
	listeners, listenersErr := Sockets(Listening)
	connections, err := Sockets(Established)
	listens, members := map[uint16]bool{}, map[netip.Addr]bool{}
	for _, s := range listeners {
		listens[s.LocalPort] = true
	}
	for _, s := range connections {
		members[s.Remote] = members[s.Remote] || s.LocalPort == managerPort
	}
	// A worker dials a manager, and managers dial each other.
	dials := slices.ContainsFunc(connections, func(s Socket) bool {
		isOutgoing := s.Remote != s.Local && !listens[s.LocalPort]
		mayReachManager := s.RemotePort == managerPort || members[s.Remote] && s.RemotePort != gossipPort
		return isOutgoing && mayReachManager
	})
	cannotTell := err != nil || listenersErr != nil
	isWorker := listens[gossipPort] && !listens[managerPort]
	return cannotTell || dials || isWorker
}
