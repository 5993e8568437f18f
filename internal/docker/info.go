package docker

import (
	"bytes"
	"context"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/swarm"
	"github.com/moby/moby/client"

	"safe-ipam/internal/cidr"
)

// Info is what a dockerd says of itself.
type Info struct {
	ID, DockerRootDir, OperatingSystem string
	ServerVersion                      string
	SecurityOptions                    []string
	LiveRestoreEnabled                 bool
	Plugins                            struct{ Authorization []string } // as of dockerd's start
	DefaultAddressPools                []struct {
		Base string
		Size int
	}
	Swarm swarm.Info
}

// Info asks dockerd.
func (c *Client) Info(ctx context.Context) (Info, error) {
	return get[Info](ctx, c, "/info")
}

// Arch returns dockerd's architecture, as Go names it.
func (c *Client) Arch(ctx context.Context) (string, error) {
	version, err := c.api.ServerVersion(ctx, client.ServerVersionOptions{})
	return version.Arch, err
}

// Desktop is the confinement of Docker Desktop.
const Desktop = "Docker Desktop"

// Confinement names what keeps dockerd's networks in a namespace or a machine of their own, if anything does.
func (i Info) Confinement() string {
	switch {
	case strings.Contains(i.OperatingSystem, Desktop):
		return Desktop
	case slices.Contains(i.SecurityOptions, "name=rootless"):
		return "rootless Docker"
	}
	return ""
}

// Pools returns the built-in driver's IPv4 pools, or none if dockerd does not say. After
// a reload, Docker 27 to 29 show no base for a configured pool, until their next start.
func (i Info) Pools() []cidr.Pool {
	if len(i.DefaultAddressPools) == 0 {
		return DefaultPools()
	}
	return i.poolsWhere(netip.Addr.Is4)
}

// IPv6Pools returns the IPv6 pools that dockerd is given.
func (i Info) IPv6Pools() []cidr.Pool {
	return i.poolsWhere(netip.Addr.Is6)
}

func (i Info) poolsWhere(isOfFamily func(netip.Addr) bool) (pools []cidr.Pool) {
	for _, p := range i.DefaultAddressPools {
		if base := parseCIDR(p.Base); isOfFamily(base.Addr()) {
			pools = append(pools, cidr.Pool{Base: base.Masked(), Size: max(p.Size, base.Bits())})
		}
	}
	return pools
}

// DefaultPools returns the pools of a dockerd that is given none.
func DefaultPools() (pools []cidr.Pool) {
	for _, base := range []string{"172.17.0.0/16", "172.18.0.0/16", "172.19.0.0/16", "172.20.0.0/14", "172.24.0.0/14", "172.28.0.0/14"} {
		pools = append(pools, cidr.Pool{Base: netip.MustParsePrefix(base), Size: 16})
	}
	return append(pools, cidr.Pool{Base: netip.MustParsePrefix("192.168.0.0/16"), Size: 20})
}

// AreDefaultPools reports whether pools are the ones that a dockerd has if it is given none.
func AreDefaultPools(pools []cidr.Pool) bool {
	return slices.Equal(pools, DefaultPools())
}

// ConfiguredPools returns the bases of the IPv4 pools, unless they are dockerd's defaults.
func (i Info) ConfiguredPools() []netip.Prefix {
	if len(i.DefaultAddressPools) == 0 {
		return nil
	}
	return cidr.Bases(i.Pools())
}

// InSwarm reports whether dockerd is a node of one, or is about to be.
func (i Info) InSwarm() bool {
	return i.Swarm.LocalNodeState != "" && i.Swarm.LocalNodeState != swarm.LocalNodeStateInactive
}

// SwarmProblem says why the records of dockerd's Swarm cannot be read just now, if they cannot.
func (i Info) SwarmProblem() string {
	switch state := i.Swarm.LocalNodeState; {
	case i.Swarm.Error != "":
		return i.Swarm.Error
	case i.InSwarm() && state != swarm.LocalNodeStateActive:
		return "this node is " + string(state)
	case i.Swarm.ControlAvailable && i.Swarm.Cluster == nil:
		return "the leader does not answer"
	}
	return ""
}

// SwarmPools returns the pools of Swarm's own IPAM driver. Only a manager knows them.
func (i Info) SwarmPools() []netip.Prefix {
	if i.Swarm.Cluster == nil {
		return nil
	}
	return swarmPools(i.Swarm.Cluster.DefaultAddrPool)
}

// DefaultSwarmPool returns the address pool of a Swarm which is given none.
func DefaultSwarmPool() netip.Prefix {
	return netip.MustParsePrefix("10.0.0.0/8")
}

func swarmPools(given []netip.Prefix) []netip.Prefix {
	if len(given) == 0 {
		return []netip.Prefix{DefaultSwarmPool()}
	}
	return given
}

// ReadInit reads the request of docker swarm init, and returns the pools that Swarm's own
// driver would get. It is not new if it is unreadable, or recovers a Swarm that exists.
func ReadInit(body []byte) (pools []netip.Prefix, isNew bool) {
	var request struct {
		DefaultAddrPool []string
		ForceNewCluster bool
	}
	err := json.NewDecoder(bytes.NewReader(body)).Decode(&request)
	for _, pool := range request.DefaultAddrPool {
		pools = append(pools, parseCIDR(strings.TrimSpace(pool)).Masked())
	}
	return swarmPools(pools), err == nil && !request.ForceNewCluster && !slices.Contains(pools, netip.Prefix{})
}
