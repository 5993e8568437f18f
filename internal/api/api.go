// Package api defines what the command line asks of the plugin, and what it is
// told. The JSON of the answers is also the output of --json, so a field may be
// added but never renamed or removed.
package api

import (
	"cmp"
	"math/big"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// A Method is the path of a call, with the types of its request and its answer.
type Method[Request, Answer any] string

// None stands for no request, or no answer.
type None struct{}

// The calls of the command line and the agent, beside Docker's on the driver's socket.
const (
	PickMethod      Method[PickRequest, Verdict]    = "/SafeIPAM.Pick"
	CheckMethod     Method[[]Pin, []Verdict]        = "/SafeIPAM.Check"
	AuthorizeMethod Method[ForeignRequest, Verdict] = "/SafeIPAM.Authorize"
	StatusMethod    Method[None, Status]            = "/SafeIPAM.Status"
	// SampledMethod gives the status as of the driver's last sample of the host.
	SampledMethod     Method[None, Status]               = "/SafeIPAM.Sampled"
	BeginRepairMethod Method[None, Token]                = "/SafeIPAM.BeginRepair"
	RepairMethod      Method[RepairRequest, []Step]      = "/SafeIPAM.Repair"
	SetMethod         Method[[]settings.Edit, SetResult] = "/SafeIPAM.Set"
	ActivityMethod    Method[ActivityRequest, Activity]  = "/SafeIPAM.Activity"
	// ForeignMethod tells the driver of the networks of other IPAM drivers.
	ForeignMethod Method[[]ForeignSubnet, None] = "/SafeIPAM.Foreign"

	// MetricsPath is where the agent gives its metrics, as text.
	MetricsPath = "/SafeIPAM.Metrics"
)

// An Advisor answers questions about a host and reserves nothing. The plugin is
// one; a command that cannot reach it runs its own.
type Advisor interface {
	Pick(PickRequest) (Verdict, error)
	Check([]Pin) ([]Verdict, error)
	Status() (Status, error)
}

// A PickRequest asks for a free subnet.
type PickRequest struct {
	Size  int            `json:"size,omitempty"`
	IPv6  bool           `json:"ipv6,omitempty"`
	Avoid []netip.Prefix `json:"avoid,omitempty"`
	// Overlay asks for one from where overlays get theirs.
	Overlay bool `json:"overlay,omitempty"`
}

// A Pin is a subnet to be judged. With no subnet, only its options are.
type Pin struct {
	Subnet  string            `json:"subnet"`
	Range   string            `json:"range,omitempty"`
	Options map[string]string `json:"options,omitempty"`
	// Overlay says that it is for a Swarm's network, and Others holds the subnets of the rest of those.
	Overlay bool           `json:"overlay,omitempty"`
	Others  []netip.Prefix `json:"others,omitempty"`
	// Replaces holds the subnets of the networks that the pin would replace,
	// Bridges their interfaces and Fixed their addresses. They are not in its way.
	Replaces []netip.Prefix `json:"replaces,omitempty"`
	Bridges  []string       `json:"bridges,omitempty"`
	Fixed    []netip.Addr   `json:"fixed,omitzero"`
	// NameServers holds those that the asker can read, and the plugin may not. Planned holds the
	// addresses that the network's containers will ask for, which are none of those.
	NameServers []netip.Addr `json:"name_servers,omitempty"`
	Planned     []netip.Addr `json:"-"`
}

// A Verdict is a decision on a subnet.
type Verdict struct {
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Accepted bool         `json:"accepted"`
	Refusal  string       `json:"refusal,omitempty"`
	// Code is that of the conflict behind the refusal, if there is one.
	Code Code `json:"code,omitempty"`
	// Cause says what the subnet does that is refused, captured or hinted, with no advice.
	Cause    string   `json:"cause,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Hinted says that the subnet overlaps something remembered.
	Hinted bool `json:"hinted,omitempty"`
	// Captured says that its traffic would not reach its bridge.
	Captured bool `json:"captured,omitempty"`
	// Skipped lists the sources that could not be read.
	Skipped []string `json:"skipped,omitempty"`
	// Avoid holds, for the guard, the ranges to steer the built-in driver around.
	Avoid []netip.Prefix `json:"avoid,omitempty"`
}

// A ForeignRequest is the guard's question about one network of another IPAM driver.
type ForeignRequest struct {
	// Pins are judged as the driver's own are. One that replaces itself has been made already.
	Pins []Pin `json:"pins,omitempty"`
	// Automatic is there if the built-in driver is to choose an IPv4 subnet.
	Automatic *BuiltInRequest `json:"automatic,omitempty"`
}

// A BuiltInRequest is what the built-in driver is about to be asked for.
type BuiltInRequest struct {
	// Pools are the engine's. There are none if they cannot be known.
	Pools []settings.Pool `json:"pools,omitempty"`
	// Size is zero for each pool's own.
	Size int `json:"size,omitempty"`
	// Blocks counts those that are wanted, by this create and by all under way.
	Blocks int `json:"blocks"`
	// Taken holds the subnets that it has given out.
	Taken []netip.Prefix `json:"taken,omitempty"`
}

// Status is the plugin's view of the host and of itself.
type Status struct {
	Version string `json:"version,omitempty"`
	// Agent says that an agent is looking after this driver.
	Agent    bool              `json:"agent"`
	Settings settings.Settings `json:"settings"`
	// Values has each setting as it was given, the agent's too, and its source.
	Values []settings.Value `json:"setting_values,omitempty"`
	// BadSetting and BadState say why requests are being refused, if they are.
	BadSetting string `json:"bad_setting,omitempty"`
	BadState   string `json:"bad_state,omitempty"`
	// BadNames lists the settings that BadSetting is about.
	BadNames  []settings.Name `json:"bad_setting_names,omitempty"`
	Pools     []PoolUse       `json:"pools"`
	Networks  []NetworkUse    `json:"networks"`
	Obstacles []host.Obstacle `json:"obstacles"`
	// Omitted counts the obstacles that were too many to list.
	Omitted int          `json:"obstacles_omitted"`
	Hints   []state.Hint `json:"hints"`
	Skipped []string     `json:"skipped"`
}

// NameNetworks fills in the names of the networks from the engine's subnets.
func (s Status) NameNetworks(subnets []EngineSubnet) {
	names := map[state.GrantID][]string{}
	for _, subnet := range subnets {
		id, _ := state.NewGrantID(subnet.Subnet, subnet.Range)
		names[id] = append(names[id], subnet.Network)
	}
	for i, use := range s.Networks {
		s.Networks[i].Names = append([]string{}, names[state.GrantID{Subnet: use.Subnet, Range: use.Range}]...)
	}
}

// The marks in a pool's map.
const (
	MarkGiven      = '#'
	MarkRouted     = 'r'
	MarkExcluded   = 'x'
	MarkRemembered = 'm'
	MarkFree       = '.'
)

// PoolUse counts a pool's blocks. Each counts once, in the first field that
// applies to it.
type PoolUse struct {
	settings.Pool
	Blocks     *big.Int `json:"blocks"`
	Given      *big.Int `json:"given_out"`
	Routed     *big.Int `json:"routed"`
	Excluded   *big.Int `json:"excluded"`
	Remembered *big.Int `json:"remembered"`
	Free       *big.Int `json:"free"`
	// Map has one mark for each of up to 64 equal parts of the pool.
	Map string `json:"map"`
}

// NetworkUse describes a subnet that has been given out.
type NetworkUse struct {
	Subnet netip.Prefix `json:"subnet"`
	Range  netip.Prefix `json:"range"`
	// Names come from the engine. The plugin never learns them.
	Names    []string  `json:"names"`
	Networks int       `json:"networks"`
	Used     int       `json:"addresses_used"`
	Capacity *big.Int  `json:"addresses"`
	LAN      bool      `json:"lan"`
	Since    time.Time `json:"since"`
	// Overlay marks a Swarm's network. Used then counts this node's addresses, or with ClusterWide, on the leader, all.
	Overlay     bool `json:"overlay"`
	ClusterWide bool `json:"cluster_wide,omitempty"`
	// Draining marks a subnet outside the current pools.
	Draining bool `json:"draining"`
}

// A SetResult is the outcome of changing settings.
type SetResult struct {
	Changed bool `json:"changed"`
	// Settings holds those that were named, as they now are.
	Settings []settings.Value `json:"settings"`
}

// AgentSocket returns the socket at which the agent lets in the users of an engine's
// socket. It is in the same directory, so that the same people can get to it.
func AgentSocket(engineSocket string) string {
	if engineSocket == "" {
		return ""
	}
	return strings.TrimSuffix(engineSocket, ".sock") + "-ipam.sock"
}

// An ActivityRequest asks what is new. It reads neither the host nor the disk.
type ActivityRequest struct {
	// Agent is set by an agent whose engine is proven to use this driver.
	Agent *settings.Start `json:"agent,omitempty"`
	// After holds the answer back while it would have this cursor, for ActivityWait at most.
	After Cursor `json:"after,omitzero"`
}

// ActivityWait is the longest that an answer is held back.
const ActivityWait = 20 * time.Second

// A Cursor changes whenever the driver has done something.
type Cursor struct {
	// Instance is new at each start.
	Instance string `json:"instance"`
	Changes  uint64 `json:"changes"`
}

// An Activity says what a driver has done since it started.
type Activity struct {
	Cursor
	Version string `json:"version"`
	// Managed says that it is a managed plugin. Installation tells one that the
	// install command made from all others.
	Managed      bool   `json:"managed,omitempty"`
	Installation string `json:"installation,omitempty"`
	// Revision grows when the settings, the memory or the state's health change.
	Revision uint64          `json:"revision"`
	Refusals map[Code]uint64 `json:"refusals"`
	// Repairs counts the changes that repairs have made.
	Repairs uint64 `json:"repairs"`
	// Freed holds the addresses that they freed, and that nothing has had since.
	Freed    []netip.Addr `json:"freed,omitempty"`
	Settings settings.Raw `json:"settings"`
}

// A ForeignSubnet belongs to a network of another IPAM driver, or of a Swarm.
type ForeignSubnet struct {
	Subnet netip.Prefix `json:"subnet"`
	Bridge string       `json:"bridge,omitempty"`
	// Overlay marks a Swarm's network, which may be this driver's on another node.
	Overlay bool `json:"overlay,omitempty"`
	// Serving holds those of its containers that are name servers of the host.
	Serving []netip.Addr `json:"serving,omitempty"`
}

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
}

// An Overlay is one subnet of one of a Swarm's networks.
type Overlay struct {
	Network string       `json:"network"`
	Subnet  netip.Prefix `json:"subnet"`
	Range   netip.Prefix `json:"range,omitzero"`
	// InUse covers the addresses of its services, and of its tasks that have not ended.
	InUse []netip.Prefix `json:"in_use,omitempty"`
	// Partial says that they were too many to send.
	Partial bool `json:"partial,omitempty"`
	// Unsure says that its IPAM driver may be another.
	Unsure bool `json:"unsure,omitempty"`
	// Nodes is how many have an address of their own in it, which the Engine API does not show.
	Nodes int `json:"nodes,omitempty"`
	// Joined is a time by which each of those had it, if one is known.
	Joined time.Time `json:"joined,omitzero"`
}
