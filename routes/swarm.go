package routes

import (
	"net"
	"os"
	"regexp"

	"safe-ipam/internal/host"
)

// gossip matches a socket on port 7946, which a Swarm's nodes cannot change.
var gossip = regexp.MustCompile(`(?m)^ *\d+: [0-9A-F]+:1F0A `)

// InSwarm reports whether this host may be a node of a Swarm. A new node gossips before it has
// the bridge, and one that restarts has the bridge before it gossips.
func InSwarm() bool {
	if _, err := net.InterfaceByName(host.SwarmBridge); err == nil {
		return true
	}
	for _, table := range []string{"/proc/net/udp", "/proc/net/udp6"} {
		if sockets, _ := os.ReadFile(table); gossip.Match(sockets) {
			return true
		}
	}
	return false
}
