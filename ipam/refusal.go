package ipam

import (
	"fmt"
	"net/netip"
	"strings"

	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// A refusal is a pin with a conflict that is not lifted.
type refusal struct {
	Conflict                 // the gravest such conflict
	inWay    []host.Obstacle // all that allow-overlap would lift
	loss     string          // see state.Meta.Loss
	free     netip.Prefix    // a subnet to use instead, if there is one
	mayBeLAN bool            // see looksLikeLAN
	foreign  bool            // The network is another IPAM driver's.
	made     bool            // That driver has made it already, and may have chosen the subnet.
}

func (r *refusal) Unwrap() error { return codes.Refusal{Code: r.Code, Message: r.Error()} }

// Error is one line that says what to do.
func (r *refusal) Error() string {
	cause, _ := r.explain()
	line := fmt.Sprintf("subnet %s %s; omit the subnet", r.Subnet, cause)
	if r.made {
		line = fmt.Sprintf("subnet %s %s, so the network is removed again; try again with no subnet", r.Subnet, cause)
	}
	if r.free.IsValid() {
		line += fmt.Sprintf(", or use %s, which is free", r.free)
	} else {
		line += ", or pin one that 'safe-ipam pick' prints"
	}
	if alternatives := r.alternatives(); alternatives != "" {
		line += "; " + alternatives
	}
	return line
}

// alternatives says how the subnet could be kept, if it could.
func (r *refusal) alternatives() string {
	var ways []string
	if _, advice := r.explain(); advice != "" {
		ways = append(ways, advice)
	}
	if r.mayBeLAN && !r.foreign {
		ways = append(ways, "a macvlan or ipvlan network on this subnet needs the IPAM option network-driver=macvlan or ipvlan, "+
			"or else no IPAM driver, as with Compose 2.0 to 5.5.0, which drops options")
	}
	return strings.Join(ways, "; ")
}

// explain returns the words that follow "subnet X", and any advice beyond
// choosing another.
func (r *refusal) explain() (cause, advice string) {
	switch r.Code {
	case codes.GatewaySwallowed:
		if !r.Overlay {
			return fmt.Sprintf("contains %s and would cut its connectivity", r.With), ""
		}
	case codes.StateLost:
		return "may hold addresses that are in use, because " + r.loss, "to use this subnet, first " + codes.RepairAdvice
	case codes.SubnetTaken:
		if r.With.Kind == host.KindPromised {
			return fmt.Sprintf("overlaps %s, and would keep it from starting",
				r.With), "if daemon.json no longer says so, run 'safe-ipam check " + r.Subnet.String() + "' first"
		}
		return fmt.Sprintf("overlaps %s, a subnet given out to another network", r.With.Prefix), "if that network is gone, " +
			codes.RepairAdvice
	case codes.ExcludeShadowed:
		return "overlaps " + r.With.Exclusion.Against(r.Subnet), ""
	case codes.SubnetUnusable:
		return fmt.Sprintf("overlaps %s, where no network can work", r.With), ""
	}
	verb := "overlaps"
	if r.With.Prefix.IsSingleIP() {
		verb = "contains"
	}
	if r.With.Container && r.With.Kind == host.KindInterface {
		return fmt.Sprintf("%s %s, which is another Docker network's", verb, r.With), ""
	}
	lift := "IPAM option " + OverlapOption
	if r.foreign {
		lift = "label " + OverlapLabel
	}
	advice = "if the overlap is meant, set the " + lift + "=true or add the subnet to ALLOW_OVERLAP"
	if r.Overlay {
		return fmt.Sprintf("%s %s and would hide it from the overlay's containers", verb, r.With), advice
	}
	return fmt.Sprintf("%s %s and would hide it from this host", verb, r.With), withBypass(advice, r.Subnet, r.inWay...)
}

// warnings words the conflicts of an accepted subnet, one of each sort.
func warnings(conflicts []Conflict) (lines []string) {
	for i, c := range conflicts {
		victim := "this host"
		if c.Overlay {
			victim = "its containers"
		}
		switch {
		case c.Lift == LiftOverlap && i == 0:
			lines = append(lines,
				withBypass(fmt.Sprintf("subnet %s overlaps %s, as allowed", c.Subnet, c.With), c.Subnet, inWay(conflicts)...))
		case i > 0 && conflicts[i-1].Code == c.Code:
		case c.Code == codes.PolicyCapture:
			lines = append(lines, fmt.Sprintf("subnet %s lies under %s", c.Subnet, c.Capture()))
		case c.Code == codes.HintShadowed:
			lines = append(lines,
				fmt.Sprintf("subnet %s overlaps %s, which %s cannot reach while the network exists", c.Subnet, c.With, victim))
		case c.Code == codes.SubnetPublic && c.With.Prefix == cloudMetadata():
			lines = append(lines, fmt.Sprintf("subnet %s holds %s, so in a cloud %s will not reach the metadata service", c.Subnet,
				cloudMetadata().Addr(), victim))
		case c.Code == codes.SubnetPublic:
			lines = append(lines,
				fmt.Sprintf("subnet %s is public address space, so %s will not reach whoever has those addresses", c.Subnet, victim))
		}
	}
	return lines
}

// Capture names what captures a network's traffic, and gives the cure.
func (c Conflict) Capture() string {
	what := c.With.String()
	if c.With.Copy {
		what += ", a copy of its own"
	}
	cure := "see 'safe-ipam doctor'"
	if commands := c.With.Bypass(c.Subnet); commands != nil {
		cure = fmt.Sprintf("run '%s'", strings.Join(commands, " && "))
	}
	return what + ", which captures its traffic; " + cure
}

// inWay returns the obstacles that allow-overlap lifts.
func inWay(conflicts []Conflict) (obstacles []host.Obstacle) {
	for _, c := range conflicts {
		if c.Lift == LiftOverlap {
			obstacles = append(obstacles, c.With)
		}
	}
	return obstacles
}

// withBypass adds the policy rule that subnet needs, if one of the obstacles
// would capture its traffic whatever safe-ipam is told to allow.
func withBypass(message string, subnet netip.Prefix, obstacles ...host.Obstacle) string {
	for _, o := range obstacles {
		if commands := o.Bypass(subnet); commands != nil {
			return fmt.Sprintf("%s, and run '%s', or that rule or table will capture the network's traffic", message,
				strings.Join(commands, " && "))
		}
	}
	return message
}
