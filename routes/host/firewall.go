package host

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// DockerRange returns the private range in which Docker usually puts its networks, and which firewalls therefore name.
func DockerRange() netip.Prefix {
	return netip.MustParsePrefix("172.16.0.0/12")
}

// BenchmarkRange returns the range that RFC 2544 sets aside for tests. The internet does not route it, but it is not
// private either: a firewall that drops outsiders on their way to the private ranges lets them through to this one.
func BenchmarkRange() netip.Prefix {
	return netip.MustParsePrefix("198.18.0.0/15")
}

// A FirewallRule is a rule that has addresses written in it. An ipset counts as one, with a Table and no Chain.
type FirewallRule struct {
	// Family is the word that nft has for the table's family, such as "ip" or "inet".
	Family, Table, Chain string
	// Number is the rule's place in its chain, from 1.
	Number int
	// Legacy marks a rule of iptables-legacy.
	Legacy bool
	// Sources and Destinations hold the ranges that the rule tests for. The address that it translates to is a destination.
	Sources, Destinations []netip.Prefix
	// Shape is the same for rules that differ only in their addresses, counters and comments.
	Shape string `json:"-"`
}

// String says where the rule is, for use inside a sentence.
func (r FirewallRule) String() string {
	if r.Chain == "" {
		return "the ipset " + text.Plain(r.Table)
	}
	return fmt.Sprintf("rule %d of the firewall's chain %s (table %s)", r.Number, text.Plain(r.Chain), text.Plain(r.Table))
}

// Command returns the command that shows the rule.
func (r FirewallRule) Command() string {
	table := text.ShellWord(text.Plain(r.Table))
	chain := text.ShellWord(text.Plain(r.Chain))
	program := map[string]string{"ip": "iptables", "ip6": "ip6tables"}[r.Family]
	switch {
	case r.Chain == "":
		return "ipset list " + table
	case r.Legacy:
		return fmt.Sprintf("%s-legacy -t %s -S %s %d", program, table, chain, r.Number)
	case program != "" && slices.Contains([]string{"filter", "nat", "mangle", "raw"}, r.Table):
		return fmt.Sprintf("%s -t %s -S %s %d", program, table, chain, r.Number)
	}
	return fmt.Sprintf("nft list chain %s %s %s", r.Family, table, chain)
}

// Job is the same for rules that do one job together, as three rules do for the three private ranges.
func (r FirewallRule) Job() string {
	return strings.Join([]string{r.Family, r.Table, r.Chain, r.Shape}, "\x00")
}

// A Firewall is what the host's firewall means for the choice of a range. The zero value says that it has not been read.
type Firewall struct {
	Read bool `json:"read,omitempty"`
	// Unreadable says why the rules are not known.
	Unreadable string `json:"unreadable,omitempty"`
	// SinglesOut names a rule that holds a /16 or more of private space, and not BenchmarkRange.
	SinglesOut string `json:"singles_out,omitempty"`
	// OnlyDockerRange is a rule that holds all of DockerRange, and has no like for the top of LANRange.
	OnlyDockerRange *FirewallRule `json:"only_docker_range,omitempty"`
}

// FirewallOf sums up the rules.
func FirewallOf(rules []FirewallRule, unreadable error) Firewall {
	f := Firewall{Read: true}
	if unreadable != nil {
		f.Unreadable = unreadable.Error()
		return f
	}
	private := cidr.SetOf(Summaries()...)
	holdsLAN := map[string]bool{}
	for _, rule := range rules {
		for _, p := range slices.Concat(rule.Sources, rule.Destinations) {
			wide := p.Addr().Is4() && p.Bits() <= 16
			if f.SinglesOut == "" && wide && private.Overlaps(p) && !cidr.Covers(p, BenchmarkRange()) {
				f.SinglesOut = fmt.Sprintf("%s names %s", rule, p)
			}
			holdsLAN[rule.Job()] = holdsLAN[rule.Job()] || cidr.Covers(p, ReserveRange())
		}
	}
	for _, rule := range rules {
		if !holdsLAN[rule.Job()] && cidr.SetOf(slices.Concat(rule.Sources, rule.Destinations)...).Covers(DockerRange()) {
			f.OnlyDockerRange = &rule
			break
		}
	}
	return f
}

// Objection says why BenchmarkRange must not be chosen by default, if it must not.
func (f Firewall) Objection() string {
	switch {
	case f.SinglesOut != "":
		return fmt.Sprintf("%s is not private space, and %s, so ports there could be open to outsiders", BenchmarkRange(), f.SinglesOut)
	case f.Unreadable != "":
		return fmt.Sprintf("%s is not private space, and may be open to outsiders (%s)", BenchmarkRange(), f.Unreadable)
	}
	return ""
}
