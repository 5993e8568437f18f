// Package api defines what the command line asks of the plugin, and what it is
// told. The JSON of the answers is also the output of --json, so a field may be
// added but never renamed or removed.
package api

import (
	"net/netip"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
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

// A SetResult is the outcome of changing settings.
type SetResult struct {
	Changed bool `json:"changed"`
	// Settings holds the settings that were named, as they now are.
	Settings []settings.Value `json:"settings"`
	// Former holds the settings that have changed, as they were.
	Former []settings.Value `json:"former,omitempty"`
}

// Refuses reports whether the guard is to act on a refusal.
func (r Ruling) Refuses() bool {
	return r.Refusal != "" && !r.Unenforced
}

// ChallengeOption carries a repair's token to the driver by way of dockerd, in a request for a network
// that is always refused. Only the driver that issued the token refuses it with codes.OwnChallenge,
// which proves that this driver name on this dockerd leads to this driver.
const ChallengeOption = "com.docker.safe-ipam.challenge"
