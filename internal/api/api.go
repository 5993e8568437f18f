// Package api defines what the command line asks of the plugin, and what it is
// told. The JSON of the answers is also the output of --json, so a field may be
// added but never renamed or removed.
package api

import (
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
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
	CheckMethod     Method[CheckRequest, []Verdict] = "/SafeIPAM.Check"
	SpaceMethod     Method[Asker, Space]            = "/SafeIPAM.Space"
	AuthorizeMethod Method[ForeignRequest, Verdict] = "/SafeIPAM.Authorize"
	StatusMethod    Method[Asker, Status]           = "/SafeIPAM.Status"
	// SampledMethod gives the status as of the driver's last sample of the host.
	SampledMethod     Method[None, Status]               = "/SafeIPAM.Sampled"
	BeginRepairMethod Method[None, Token]                = "/SafeIPAM.BeginRepair"
	RepairMethod      Method[RepairRequest, []Step]      = "/SafeIPAM.Repair"
	SetMethod         Method[[]settings.Edit, SetResult] = "/SafeIPAM.Set"
	ActivityMethod    Method[ActivityRequest, Activity]  = "/SafeIPAM.Activity"
	// AgentMethod is called again and again by an agent whose engine is proven to use this driver.
	AgentMethod Method[AgentNews, None] = "/SafeIPAM.Agent"
	// EngineMethod tells the driver what dockerd's settings say, which no managed plugin can read.
	EngineMethod Method[state.EngineRanges, None] = "/SafeIPAM.Engine"
	// FilesMethod gives what has been read of the administrator's files, and LoadFilesMethod replaces that. No managed plugin can read them.
	FilesMethod     Method[None, settings.Files] = "/SafeIPAM.Files"
	LoadFilesMethod Method[LoadRequest, None]    = "/SafeIPAM.LoadFiles"
	// LastSettingsMethod and LastFilesMethod are answered by the agent, from its copies.
	LastFilesMethod    Method[None, settings.Files] = "/SafeIPAM.LastFiles"
	LastSettingsMethod Method[None, settings.Raw]   = "/SafeIPAM.LastSettings"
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
	Space() (Space, error)
	Status() (Status, error)
	// NoteEngine has all later answers, to anyone, count what dockerd takes at its next start.
	NoteEngine(state.EngineRanges) error
}

// An Asker is what counts for one question, as well as all that the driver knows.
type Asker struct {
	settings.Given
	// NameServers holds those that it can read, and a managed driver may not.
	NameServers []netip.Addr `json:"name_servers,omitempty"`
}

// A LoadRequest gives the driver a new reading of the files.
type LoadRequest struct {
	Files settings.Files `json:"files"`
	// Replaces is the digest of the reading that it builds on. If the driver has another by now, the request is refused.
	Replaces string `json:"replaces"`
}

// A CheckRequest asks for a verdict on each pin.
type CheckRequest struct {
	Asker
	Pins []Pin `json:"pins"`
}

// A PickRequest asks for a free subnet.
type PickRequest struct {
	Asker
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
	// Bridge is the interface that a new network asks for by name, and Gateway the address that it gives it.
	Bridge  string     `json:"bridge,omitempty"`
	Gateway netip.Addr `json:"gateway,omitzero"`
	// Planned holds the addresses that the network's containers will ask for, which are none of the asker's name servers.
	Planned []netip.Addr `json:"-"`
}

// A Verdict is a decision on a subnet.
type Verdict struct {
	Subnet   netip.Prefix `json:"subnet,omitzero"`
	Accepted bool         `json:"accepted"`
	Refusal  string       `json:"refusal,omitempty"`
	// Code is that of the conflict behind the refusal, if there is one.
	Code Code `json:"code,omitempty"`
	// Cause says what the subnet does that is refused, captured, hinted or public, with no advice.
	Cause string `json:"cause,omitempty"`
	// Alternatives is the part of a refusal that says how to keep the subnet, if that can be done.
	Alternatives string   `json:"alternatives,omitempty"`
	Warnings     []string `json:"warnings,omitempty"`
	// Hinted says that the subnet overlaps something remembered.
	Hinted bool `json:"hinted,omitempty"`
	// Captured says that its traffic would not reach its bridge.
	Captured bool `json:"captured,omitempty"`
	// Public says that it hides addresses which are not the site's to use.
	Public bool `json:"public,omitempty"`
	// Presumed says that it lies where the site probably has LANs. That is held against no pin.
	Presumed bool `json:"presumed_lan,omitempty"`
	// Skipped lists the sources that could not be read.
	Skipped []string `json:"skipped,omitempty"`
	// BadFiles says why some of the administrator's files count as they last were, or not at all.
	BadFiles []string `json:"bad_files,omitempty"`
	// Avoid holds, for the guard, the ranges to steer the built-in driver around.
	Avoid []netip.Prefix `json:"avoid,omitempty"`
	// Reserve holds those of them that only keep a pool closed until the others are.
	Reserve []netip.Prefix `json:"reserve,omitempty"`
	// Scarce says that a few creates could use up the blocks that are open, and that more could then be opened.
	Scarce bool `json:"scarce,omitempty"`
	// Steering holds the steering routes that the host had then.
	Steering []netip.Prefix `json:"steering,omitempty"`
	// Unenforced tells the guard that MODE is warn, so that it only logs the rest.
	Unenforced bool `json:"unenforced,omitempty"`
}

// Refuses reports whether the guard is to act on a refusal.
func (v Verdict) Refuses() bool {
	return v.Refusal != "" && !v.Unenforced
}

// A Space describes the IPv4 space from which dockerd's ranges could come: Docker's own two private ranges, and POOLS.
type Space struct {
	Pools []settings.Pool `json:"pools"`
	// Used holds what the host certainly uses, or is excluded.
	Used []netip.Prefix `json:"used,omitempty"`
	// Routed holds the private ranges that a route covers whole, and Captured those whose traffic would not reach a bridge.
	Routed   []netip.Prefix `json:"routed,omitempty"`
	Captured []netip.Prefix `json:"captured,omitempty"`
	// These are guesses: what the host has used before, the neighbourhoods of that and of what it uses, and the presumed LAN.
	Remembered []netip.Prefix `json:"remembered,omitempty"`
	Near       []netip.Prefix `json:"near,omitempty"`
	Presumed   []netip.Prefix `json:"presumed,omitempty"`
	// Networks holds the subnets of Docker's, and Awaited those that a pin or a key is likely to ask for.
	Networks []netip.Prefix `json:"networks,omitempty"`
	Awaited  []netip.Prefix `json:"awaited,omitempty"`
	// OnLink holds the link-scope routes that are no obstacles. Docker rejects a block under one all the same.
	OnLink []host.Obstacle `json:"on_link,omitempty"`
	// Uplinks are the subnets of the interfaces with a default route.
	Uplinks  []netip.Prefix `json:"uplinks,omitempty"`
	Firewall host.Firewall  `json:"firewall"`
	// Skipped and BadFiles are as in a Verdict.
	Skipped  []string `json:"skipped,omitempty"`
	BadFiles []string `json:"bad_files,omitempty"`
}

// A ForeignRequest is the guard's question about one network of another IPAM driver.
type ForeignRequest struct {
	Asker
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
	// Standing says that no create is known to be under way. There is then nothing to refuse: with no safe block, all are avoided.
	Standing bool `json:"standing,omitempty"`
}

// Status is the plugin's view of the host and of itself.
type Status struct {
	Version string `json:"version,omitempty"`
	// Agent says that an agent is looking after this driver.
	Agent    bool              `json:"agent"`
	Settings settings.Settings `json:"settings"`
	// Values has each setting as it was given, the agent's too, and its source.
	Values []settings.Value `json:"setting_values,omitempty"`
	// RangeFiles describes those that count, and FilesFollowed says that a change of them needs no command.
	RangeFiles    []RangeFileUse `json:"range_files"`
	FilesFollowed bool           `json:"files_followed"`
	// BadSetting and BadState say why requests are being refused, if they are.
	BadSetting string `json:"bad_setting,omitempty"`
	BadState   string `json:"bad_state,omitempty"`
	// LostOverlays holds those that get no addresses, since their records were in a file that was damaged.
	LostOverlays []netip.Prefix `json:"lost_overlays,omitempty"`
	// BadNames lists the settings that BadSetting is about.
	BadNames  []settings.Name `json:"bad_setting_names,omitempty"`
	Pools     []PoolUse       `json:"pools"`
	Networks  []NetworkUse    `json:"networks"`
	Obstacles []host.Obstacle `json:"obstacles"`
	// Engine is what the driver has been told of dockerd's next start.
	Engine state.EngineRanges `json:"engine,omitzero"`
	// Omitted counts the obstacles that were too many to list.
	Omitted int          `json:"obstacles_omitted"`
	Hints   []state.Hint `json:"hints"`
	Skipped []string     `json:"skipped"`
}

// A RangeFileUse describes a range file as it was when last good.
type RangeFileUse struct {
	Path    string `json:"path"`
	Ranges  int    `json:"ranges"`
	LeftOut int    `json:"left_out"`
	// Notes say what each rule leaves out of it.
	Notes []string `json:"notes,omitempty"`
	// Problem says why it cannot be used as it is now.
	Problem string `json:"problem,omitempty"`
}

// Problems says why requests are being refused, if they are.
func (s Status) Problems() []string {
	problems := []string{s.BadSetting, s.BadState}
	if len(s.LostOverlays) > 0 {
		problems = append(problems, fmt.Sprintf("the driver has lost its record of %s, such as %s, and gives them no addresses; "+
			"if this node still leads the Swarm, restart Docker here, and else run 'safe-ipam repair'", text.Count(len(s.LostOverlays), "overlay"), s.LostOverlays[0]))
	}
	return slices.DeleteFunc(problems, func(problem string) bool { return problem == "" })
}

// InForce returns the value of each setting.
func (s Status) InForce() settings.Raw {
	raw := settings.Raw{}
	for _, v := range s.Values {
		raw[v.Name] = v.Value
	}
	return raw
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
	// Former holds those that have changed, as they were.
	Former []settings.Value `json:"former,omitempty"`
}

// AgentSocket returns the socket at which the agent lets in the users of an engine's
// socket. It is in the same directory, so that the same people can get to it.
func AgentSocket(engineSocket string) string {
	if engineSocket == "" {
		return ""
	}
	return strings.TrimSuffix(engineSocket, ".sock") + "-ipam.sock"
}

// AgentNews is what the agent knows, and the driver cannot.
type AgentNews struct {
	Start       settings.Start `json:"start"`
	NameServers []netip.Addr   `json:"name_servers,omitempty"`
	// EnginePools holds those of the built-in driver, if they are configured.
	EnginePools []netip.Prefix `json:"engine_pools,omitempty"`
	// ReadsFiles says that it follows the administrator's files, as no managed plugin can.
	ReadsFiles bool `json:"reads_files,omitempty"`
}

// An ActivityRequest asks what is new. It reads neither the host nor the disk.
type ActivityRequest struct {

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
	// WouldRefuse counts the refusals that MODE=warn has overruled.
	WouldRefuse map[Code]uint64 `json:"would_refuse"`
	// Repairs counts the changes that repairs have made.
	Repairs uint64 `json:"repairs"`
	// Freed holds the addresses that they freed, and that nothing has had since.
	Freed []netip.Addr `json:"freed,omitempty"`
	// Stored holds the settings, unless the driver has yet to read them.
	Stored *settings.Stored `json:"stored,omitempty"`
	// Files is the digest of those that it has.
	Files string `json:"files,omitempty"`
}

// A ForeignSubnet belongs to a network of another IPAM driver, or of a Swarm.
type ForeignSubnet struct {
	Subnet netip.Prefix `json:"subnet"`
	// Network is its name, for a refusal to say.
	Network string `json:"network,omitempty"`
	Bridge  string `json:"bridge,omitempty"`
	// Overlay marks a Swarm's network, which may be this driver's on another node.
	Overlay bool `json:"overlay,omitempty"`
	// Serving holds those of its containers that are name servers of the host.
	Serving []netip.Addr `json:"serving,omitempty"`
}
