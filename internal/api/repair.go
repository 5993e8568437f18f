package api

import (
	"cmp"
	"math/big"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"safe-ipam/routes/host"
)

// ChallengeOption carries a repair's token to the plugin by way of the engine,
// in a request for a network that is always refused. Only the plugin that
// issued the token refuses it with OwnChallenge, which proves that this
// driver name on this engine leads to this plugin.
const ChallengeOption = "com.docker.safe-ipam.challenge"

// Grace is how old something must be for a repair to free it.
const Grace = 10 * time.Second

// A Token names a repair that has begun. From then on the plugin notes what the
// engine asks of it, and the repair leaves all of that alone.
type Token string

// A RepairRequest holds the engine's records, read after the token was issued.
type RepairRequest struct {
	Token   Token          `json:"token"`
	DryRun  bool           `json:"dry_run"`
	Subnets []EngineSubnet `json:"subnets"`
	// Unsure holds the subnets of networks whose driver may or may not be this
	// plugin.
	Unsure []netip.Prefix `json:"unsure,omitempty"`
	// Swarm is nil if it is not known what a Swarm holds. All of that is then left alone.
	Swarm *SwarmRecords `json:"swarm,omitempty"`
	// Unattended says that no person has judged the engine to be at rest.
	Unattended bool `json:"unattended,omitempty"`
}

// An EngineSubnet is one subnet of one of the plugin's networks.
type EngineSubnet struct {
	Network string `json:"network"`
	Bridge  string `json:"bridge,omitempty"`
	LAN     bool   `json:"lan,omitempty"`
	// Overlay marks a Swarm's. On a node that has a part of it, Unlisted endpoints may be missing from InUse.
	Overlay  bool `json:"overlay,omitempty"`
	Unlisted int  `json:"unlisted,omitempty"`
	// Counted is how many containers it has, for someone who has counted them and not read InUse.
	Counted int `json:"-"`
	// Options are the network's IPAM options.
	Options map[string]string `json:"options,omitempty"`
	// Docker 20.10 shows Subnet and Gateway as they were asked for, so the one
	// may be 0.0.0.0/26 and the other absent.
	Subnet  netip.Prefix `json:"subnet"`
	Range   netip.Prefix `json:"range,omitzero"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	// NoGateway says that the engine asks for none here, unless it is given one.
	NoGateway bool `json:"no_gateway,omitempty"`
	// Auxiliary is nil if it is not known which of InUse those are.
	Auxiliary []netip.Addr `json:"auxiliary,omitzero"`
	// InUse holds the addresses of endpoints, and the auxiliary ones.
	InUse []netip.Addr `json:"in_use,omitempty"`
	// Fixed holds those that are asked for by value, by stopped containers too.
	Fixed []netip.Addr `json:"fixed,omitempty"`
}

// Addresses returns the network's own: its gateway's and its containers'.
func (s EngineSubnet) Addresses() []netip.Addr {
	return slices.DeleteFunc(slices.Concat([]netip.Addr{s.Gateway}, s.InUse, s.Fixed), func(a netip.Addr) bool { return !a.IsValid() })
}

// HasNarrowRange reports whether automatic addresses come from only a part of the subnet.
func (s EngineSubnet) HasNarrowRange() bool {
	return s.Range.IsValid() && s.Range.Bits() > s.Subnet.Bits()
}

// An AddressUse counts the addresses that a subnet gives out unasked. The gateway is one of them.
type AddressUse struct {
	Used     int      `json:"addresses_used"`
	Capacity *big.Int `json:"addresses"`
}

// AddressUse counts within the subnet's range, if it has one.
func (s EngineSubnet) AddressUse() AddressUse {
	within := cmp.Or(s.Range, s.Subnet).Masked()
	hostBits := within.Addr().BitLen() - within.Bits()
	use := AddressUse{Used: s.Counted, Capacity: new(big.Int).Lsh(big.NewInt(1), uint(hostBits))}
	if within.Contains(s.Subnet.Addr()) && hostBits > 1 {
		use.Capacity.Sub(use.Capacity, big.NewInt(1))
	}
	if within.Addr().Is4() && within.Contains(netipx.PrefixLastIP(s.Subnet)) && hostBits > 1 {
		use.Capacity.Sub(use.Capacity, big.NewInt(1))
	}
	for _, addr := range s.InUse {
		if within.Contains(addr) {
			use.Used++
		}
	}
	if within.Contains(s.Gateway) || !s.Gateway.IsValid() && !s.NoGateway {
		use.Used++
	}
	return use
}

// IsNearlyFull reports whether at most a tenth of those addresses is left. A subnet that
// only serves fixed addresses, or a single container, has been cut to size and is never full.
func (s EngineSubnet) IsNearlyFull() bool {
	const single = 2 // The gateway and one container.
	use := s.AddressUse()
	if !use.Capacity.IsInt64() || use.Capacity.Int64() <= single {
		return false
	}
	left := use.Capacity.Int64() - int64(use.Used)
	isAutomatic := func(addr netip.Addr) bool { return !slices.Contains(s.Fixed, addr) }
	return left <= use.Capacity.Int64()/10 && (s.Counted > 0 || slices.ContainsFunc(s.InUse, isAutomatic))
}

// Completed fills in, from the network's bridge, what the engine does not show.
func (s EngineSubnet) Completed(addresses []host.Address) EngineSubnet {
	for _, own := range addresses {
		if own.Link != s.Bridge || own.Addr.IsLinkLocalUnicast() {
			continue
		}
		if s.Subnet.Addr().IsUnspecified() && CouldBe(s.Subnet, own.Subnet) {
			s.Subnet = own.Subnet
		}
		if !s.Gateway.IsValid() && own.Subnet == s.Subnet.Masked() {
			s.Gateway = own.Addr
		}
	}
	return s
}

// CouldBe reports whether what the engine shows of a subnet fits the real one.
func CouldBe(shown, subnet netip.Prefix) bool {
	if !shown.Addr().IsUnspecified() {
		return shown.Overlaps(subnet)
	}
	return shown.Addr().BitLen() == subnet.Addr().BitLen() && cmp.Or(shown.Bits(), subnet.Bits()) == subnet.Bits()
}

// An Action is what a repair does about one difference.
type Action string

// The actions. Keep changes nothing.
const (
	Free    Action = "free"
	Restore Action = "restore"
	Keep    Action = "keep"
)

// A Step is one difference between the plugin and the engine.
type Step struct {
	Action  Action       `json:"action"`
	Subnet  netip.Prefix `json:"subnet"`
	Address netip.Addr   `json:"address,omitzero"`
	Reason  string       `json:"reason"`
	// Young marks what is kept only for being under Grace old.
	Young bool `json:"young,omitempty"`
	// Doubled marks an address that is kept because it is in use twice.
	Doubled bool `json:"doubled,omitempty"`
	// Lost marks an overlay whose record only Swarm can restore.
	Lost bool `json:"lost,omitempty"`
	// Suspended marks one in which no address is chosen until Swarm has replayed those of its nodes.
	Suspended bool `json:"suspended,omitempty"`
}

// Changes reports whether the step alters the state.
func (s Step) Changes() bool {
	return s.Action != Keep
}

// String describes the step in one line.
func (s Step) String() string {
	if s.Address.IsValid() {
		return string(s.Action) + " address " + s.Address.String() + " in " + s.Subnet.String() + ": " + s.Reason
	}
	return string(s.Action) + " pool " + s.Subnet.String() + ": " + s.Reason
}

// SwarmRecords say what a Swarm holds of this driver's global address space.
type SwarmRecords struct {
	// Leader says that this engine leads one. Otherwise it holds nothing.
	Leader   bool      `json:"leader"`
	Overlays []Overlay `json:"overlays,omitempty"`
	// NodesReplayed says that since the repair began, Swarm has asked for each node's address that it had not.
	NodesReplayed bool `json:"nodes_replayed,omitempty"`
}

// An Overlay is one subnet of one of a Swarm's networks.
type Overlay struct {
	Network string       `json:"network"`
	Subnet  netip.Prefix `json:"subnet"`
	Range   netip.Prefix `json:"range,omitzero"`
	// InUse covers the addresses of its services, and of its tasks that have not ended.
	InUse []netip.Prefix `json:"in_use,omitempty"`
	// Doubled holds those that it has twice.
	Doubled []netip.Addr `json:"doubled,omitempty"`
	// Partial says that they were too many to send.
	Partial bool `json:"partial,omitempty"`
	// Unsure says that its IPAM driver may be another.
	Unsure bool `json:"unsure,omitempty"`
	// Nodes is how many have an address of their own in it, which the Engine API does not show.
	Nodes int `json:"nodes,omitempty"`
	// Joined is a time by which each of those had it, if one is known.
	Joined time.Time `json:"joined,omitzero"`
}
