// Package api defines what the command line asks of the plugin, and what it is
// told. The JSON of the answers is also the output of --json, so a field may be
// added but never renamed or removed.
package api

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/ipam/repair"
	"safe-ipam/ipam/state"
)

// A Method is the path of a call, with the types of its request and its answer.
type Method[Request, Answer any] string

// None stands for no request, or no answer.
type None struct{}

// The calls of the command line and the agent, beside Docker's on the driver's socket.
const (
	PickMethod      Method[PickRequest, ipam.Verdict]    = "/SafeIPAM.Pick"
	CheckMethod     Method[CheckRequest, []ipam.Verdict] = "/SafeIPAM.Check"
	SpaceMethod     Method[Asker, ipam.Space]            = "/SafeIPAM.Space"
	AuthorizeMethod Method[ForeignRequest, Ruling]       = "/SafeIPAM.Authorize"
	StatusMethod    Method[Asker, Status]                = "/SafeIPAM.Status"
	// SampledMethod gives the status as of the driver's last sample of the host.
	SampledMethod     Method[None, Status]                      = "/SafeIPAM.Sampled"
	BeginRepairMethod Method[None, repair.Token]                = "/SafeIPAM.BeginRepair"
	RepairMethod      Method[ipam.RepairRequest, []repair.Step] = "/SafeIPAM.Repair"
	SetMethod         Method[[]settings.Edit, SetResult]        = "/SafeIPAM.Set"
	ActivityMethod    Method[ActivityRequest, Activity]         = "/SafeIPAM.Activity"
	// AgentMethod is called again and again by an agent whose dockerd is proven to use this driver.
	AgentMethod Method[AgentNews, None] = "/SafeIPAM.Agent"
	// DockerdRangesMethod tells the driver what dockerd's settings say, which no managed plugin can read.
	DockerdRangesMethod Method[state.DockerdRanges, None] = "/SafeIPAM.Engine"
	// FilesMethod gives what has been read of the administrator's files, and LoadFilesMethod replaces that.
	// No managed plugin can read them.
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
	Pick(ipam.PickRequest) (ipam.Verdict, error)
	Check([]ipam.Pin) ([]ipam.Verdict, error)
	Space() (ipam.Space, error)
	Status() (Status, error)
	// NoteDockerdRanges has all later answers, to anyone, count what dockerd takes at its next start.
	NoteDockerdRanges(state.DockerdRanges) error
}

// An Asker is what counts for one question, as well as all that the driver knows.
type Asker struct {
	settings.Given
	// NameServers holds the name servers that the asker can read, and a managed driver may not.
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
	Pins []ipam.Pin `json:"pins"`
}

// A PickRequest asks for a free subnet.
type PickRequest struct {
	Asker
	ipam.PickRequest
}

// A ForeignRequest is the guard's question about one network of another IPAM driver.
type ForeignRequest struct {
	Asker
	ipam.ForeignRequest
}

// A Ruling answers a ForeignRequest.
type Ruling struct {
	ipam.Verdict
	// Unenforced says that MODE is warn, so that the verdict is only to be logged.
	Unenforced bool `json:"unenforced,omitempty"`
}

// Status is the driver's view of the host and of itself.
type Status struct {
	Version string `json:"version,omitempty"`
	// Agent says that an agent is looking after this driver.
	Agent    bool              `json:"agent"`
	Settings settings.Settings `json:"settings"`
	// Values has each setting as it was given, the agent's too, and its source.
	Values []settings.Value `json:"setting_values,omitempty"`
	// RangeFiles describes the files that count, and FilesFollowed says that a change of them needs no command.
	RangeFiles    []RangeFileUse `json:"range_files"`
	FilesFollowed bool           `json:"files_followed"`
	// BadSetting says why new networks are being refused, if they are, and BadNames lists the settings that it is about.
	BadSetting string          `json:"bad_setting,omitempty"`
	BadNames   []settings.Name `json:"bad_setting_names,omitempty"`

	ipam.Status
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
			"if this node still leads the Swarm, restart Docker here, and else run 'safe-ipam repair'",
			text.Count(len(s.LostOverlays), "overlay"), s.LostOverlays[0]))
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

// NameNetworks fills in the names of the networks from dockerd's subnets.
func (s Status) NameNetworks(subnets []ipam.NetworkSubnet) {
	names := map[state.GrantID][]string{}
	for _, subnet := range subnets {
		id, _ := state.NewGrantID(subnet.Subnet, subnet.Range)
		names[id] = append(names[id], subnet.Network)
	}
	for i, use := range s.Networks {
		s.Networks[i].Names = append([]string{}, names[state.GrantID{Subnet: use.Subnet, Range: use.Range}]...)
	}
}

// A SetResult is the outcome of changing settings.
type SetResult struct {
	Changed bool `json:"changed"`
	// Settings holds the settings that were named, as they now are.
	Settings []settings.Value `json:"settings"`
	// Former holds the settings that have changed, as they were.
	Former []settings.Value `json:"former,omitempty"`
}

// AgentSocket returns the socket at which the agent lets in the users of a dockerd's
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
	// BuiltInPools holds the pools of the built-in driver, if they are configured.
	BuiltInPools []netip.Prefix `json:"engine_pools,omitempty"`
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
	Revision uint64                `json:"revision"`
	Refusals map[codes.Code]uint64 `json:"refusals"`
	// WouldRefuse counts the refusals that MODE=warn has overruled.
	WouldRefuse map[codes.Code]uint64 `json:"would_refuse"`
	// Repairs counts the changes that repairs have made.
	Repairs uint64 `json:"repairs"`
	// Freed holds the addresses that they freed, and that nothing has had since.
	Freed []netip.Addr `json:"freed,omitempty"`
	// Stored holds the settings, unless the driver has yet to read them.
	Stored *settings.Stored `json:"stored,omitempty"`
	// Files is the digest of the files that the driver has.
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
	// Serving holds the network's containers that are name servers of the host.
	Serving []netip.Addr `json:"serving,omitempty"`
}

// Refuses reports whether the guard is to act on a refusal.
func (r Ruling) Refuses() bool {
	return r.Refusal != "" && !r.Unenforced
}

// ChallengeOption carries a repair's token to the driver by way of dockerd, in a request for a network
// that is always refused. Only the driver that issued the token refuses it with codes.OwnChallenge,
// which proves that this driver name on this dockerd leads to this driver.
const ChallengeOption = "com.docker.safe-ipam.challenge"
