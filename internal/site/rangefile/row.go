package rangefile

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// A row is a line of text, a row of a table, or a field of JSON. Its mentions explain each other:
// a mask belongs to an address, and a gateway lies inside its network.
type row struct {
	// mentions are the ones that must count, in the order in which they are written.
	mentions []mention
	leftOut  []omission
	label    func(mention) string
	role     role
}

// An omission is a mention that a rule leaves out.
type omission struct {
	mention
	// reason ends the sentence "It is left out".
	reason string
}

func (r *row) leaveOut(mentions []mention, reason string) {
	for _, m := range mentions {
		if m.kind != mask {
			r.leftOut = append(r.leftOut, omission{m, reason})
		}
	}
}

// addTo puts a row's ranges on a list, or says which mention is in doubt.
func (r *row) addTo(l *list) error {
	r.applyMasks()
	r.dropCovered()
	for i, m := range r.mentions {
		if err := r.doubt(i); err != nil {
			return err
		}
		if err := l.add(m.addresses.Prefixes(), r.label(m), r.role); err != nil {
			return err
		}
	}
	for _, o := range r.leftOut {
		l.leaveOut(o.text, o.reason)
	}
	return nil
}

// applyMasks joins each mask to the single addresses before it, or if there are none, to the addresses after it.
func (r *row) applyMasks() {
	start := 0
	for i, m := range r.mentions {
		if m.kind != mask {
			continue
		}
		candidates := r.mentions[start:i]
		if !slices.ContainsFunc(candidates, isSingle) {
			candidates = untilMask(r.mentions[i+1:])
		}
		applyMask(m, candidates)
		start = i + 1
	}
	r.mentions = slices.DeleteFunc(r.mentions, isMask)
}

func isMask(m mention) bool   { return m.kind == mask }
func isSingle(m mention) bool { return m.kind == single }

func untilMask(mentions []mention) []mention {
	if i := slices.IndexFunc(mentions, isMask); i >= 0 {
		return mentions[:i]
	}
	return mentions
}

// applyMask gives a mask to one address: the last that starts a network of that size. The others are gateways and servers.
// But an address that follows that network, and is not in it, was meant to have the mask, and so has a fault.
func applyMask(netmask mention, candidates []mention) {
	var owner netipx.IPRange
	for i, m := range slices.Backward(candidates) {
		masked := m.withMask(netmask)
		if isSoundNetwork(masked) && strings.HasSuffix(masked.text, "/"+lengthOf(netmask.text)) {
			candidates[i] = masked
			owner = masked.addresses
			candidates = candidates[i+1:]
			break
		}
	}
	for i, m := range slices.Backward(candidates) {
		if m.kind == single && !owner.Contains(m.addresses.From()) {
			candidates[i] = m.withMask(netmask)
			return
		}
	}
}

// withMask returns the network of a single address, and any other mention as it is.
func (m mention) withMask(netmask mention) mention {
	if m.kind != single {
		return m
	}
	if m.column == netmask.column {
		m.after = netmask.after
	}
	return m.withLength(netmask.text)
}

// dropCovered drops what only describes a network of the row, such as its gateway, its DHCP pool or its name.
func (r *row) dropCovered() {
	if len(r.mentions)+len(r.leftOut) < 2 {
		return
	}
	var networks []netip.Prefix
	for _, m := range r.mentions {
		if isSoundNetwork(m) {
			networks = append(networks, m.addresses.Prefixes()...)
		}
	}
	set := cidr.SetOf(networks...)
	covered := func(m mention) bool {
		isOutside := func(p netip.Prefix) bool { return !set.Covers(p) }
		return m.addresses.IsValid() && !slices.ContainsFunc(m.addresses.Prefixes(), isOutside)
	}
	r.mentions = slices.DeleteFunc(r.mentions, func(m mention) bool { return !isSoundNetwork(m) && covered(m) })
	r.leftOut = slices.DeleteFunc(r.leftOut, func(o omission) bool { return covered(o.mention) })
}

// isSoundNetwork is false of a default route, which is left out and so covers nothing.
func isSoundNetwork(m mention) bool {
	prefix, _ := m.addresses.Prefix()
	return m.kind == network && m.fault == nil && !isDefaultRoute(prefix)
}

// doubt says why a mention cannot be taken as it is written, if there is a reason.
func (r *row) doubt(i int) error {
	m := r.mentions[i]
	if m.fault != nil {
		return m.fault
	}
	if i+1 < len(r.mentions) {
		if next := r.mentions[i+1]; mayBeSpan(m, next) {
			return fmt.Errorf("it is unclear whether %s and %s have all between them in use; "+
				"join the two with a hyphen, give each a line of its own, or put \"# \" before a remark",
				m.text, text.Plain(next.text))
		}
	}
	if m.kind == single && r.mayHaveSize(m) {
		return fmt.Errorf("%s has no prefix length, and a number follows it; write it like 10.20.0.0/16, or with /32 for one address",
			m.text)
	}
	return nil
}

var numberFollows = regexp.MustCompile(`(?i)^[^\pL\d]*(?:\pL*(?:mas[kq]|len|prefix|bits|cidr)\pL*|to)?[^\pL\d]*(?:(\d+)|0x\w+)\b`)

// mayHaveSize reports whether a number after a single address may give its network's size, or its last address in short.
// Beside other mentions an address is more often a server's, so there the number must be fit for a prefix length.
func (r *row) mayHaveSize(m mention) bool {
	match := numberFollows.FindStringSubmatch(m.after + " " + m.nextCell)
	if match == nil {
		return false
	}
	number, _ := strconv.Atoi(match[1]) // A netmask in hex gives zero.
	return len(r.mentions) == 1 || number <= m.addresses.From().BitLen()
}

// mayBeSpan reports whether two mentions in a row may be the ends of one range, joined by a word of any language or by none.
func mayBeSpan(first, last mention) bool {
	if first.isIPv6() != last.isIPv6() {
		return false
	}
	if first.kind == single && last.kind == single {
		return first.addresses.From().Next().Less(last.addresses.From())
	}
	if first.column != last.column || last.kind == single {
		return false
	}
	between := last.before
	isList := strings.TrimSpace(between) == "" || strings.ContainsAny(between, ",;|&\t\n")
	return !isList || strings.Contains(between, "..")
}
