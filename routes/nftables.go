package routes

import (
	"cmp"
	"encoding/binary"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A rule of nftables is a short program. To test an address, it loads that from the packet,
// may mask it, and then compares it with a value or a range, or looks it up in a set.

// fields holds the attributes of one netlink message, or of one nested attribute, by type.
type fields map[uint16][]byte

func fieldsOf(b []byte) fields {
	return maps.Collect(attributes(b))
}

func (f fields) text(kind uint16) string {
	return unix.ByteSliceToString(f[kind])
}

// number reads one in network order, as all of netfilter's are.
func (f fields) number(kind uint16) int {
	if len(f[kind]) < 4 {
		return 0
	}
	return int(binary.BigEndian.Uint32(f[kind]))
}

// data reads the constant in a nested nft_data.
func (f fields) data(kind uint16) []byte {
	return fieldsOf(f[kind])[unix.NFTA_DATA_VALUE]
}

// dumpNftables streams a listing of one family, or with NFPROTO_UNSPEC of all.
func dumpNftables(request int, family byte, selectors []byte, each func(family byte, f fields)) error {
	const header = 4 // struct nfgenmsg
	payload := append([]byte{family, unix.NFNETLINK_V0, 0, 0}, selectors...)
	return dump(unix.NETLINK_NETFILTER, unix.NFNL_SUBSYS_NFTABLES<<8|request, payload, header, func(msg []byte) {
		each(msg[0], fieldsOf(msg[header:]))
	})
}

type nftSet struct {
	family      byte
	table, name string
}

// An nftParser reads rules, and each set once.
type nftParser struct {
	sets    map[nftSet][]netip.Prefix
	failure error
}

func listNftables() (rules []firewallRule, _ error) {
	families := map[byte]string{
		unix.NFPROTO_IPV4:   "ip",
		unix.NFPROTO_IPV6:   "ip6",
		unix.NFPROTO_INET:   "inet",
		unix.NFPROTO_BRIDGE: "bridge",
		unix.NFPROTO_NETDEV: "netdev",
	}
	parser := nftParser{sets: map[nftSet][]netip.Prefix{}}
	counted := map[[3]string]int{}
	err := dumpNftables(unix.NFT_MSG_GETRULE, unix.NFPROTO_UNSPEC, nil, func(family byte, f fields) {
		var r firewallRule
		r.Family = families[family]
		r.Table = f.text(unix.NFTA_RULE_TABLE)
		r.Chain = f.text(unix.NFTA_RULE_CHAIN)
		if r.Family == "" || r.isInDockersChain() {
			return
		}
		chain := [3]string{r.Family, r.Table, r.Chain}
		counted[chain]++
		r.Number = counted[chain]
		parser.parse(&r, family, f[unix.NFTA_RULE_EXPRESSIONS])
		rules = append(rules, r)
	})
	if isUnsupported(err) {
		return nil, nil
	}
	return rules, cmp.Or(err, parser.failure)
}

// A loadedAddress is one that a rule has taken from the packet, and is about to test.
type loadedAddress struct {
	// into is the rule's list of sources or of destinations.
	into *[]netip.Prefix
	// mask has the size of the address. A rule may load only the first bytes.
	mask []byte
	// from is the lower end of a range, if the range is tested in two steps.
	from netip.Addr
}

// loadedBy returns the address that a payload expression loads, or nil if it loads something else.
func (r *firewallRule) loadedBy(payload fields) *loadedAddress {
	if payload.number(unix.NFTA_PAYLOAD_BASE) != unix.NFT_PAYLOAD_NETWORK_HEADER {
		return nil
	}
	offset := payload.number(unix.NFTA_PAYLOAD_OFFSET)
	length := payload.number(unix.NFTA_PAYLOAD_LEN)
	size, sourceOffset := net.IPv4len, 12
	// IPv4 has its one byte of TTL where IPv6 has the source.
	if r.Family == "ip6" || r.Family != "ip" && (offset == 8 && length > 1 || offset == 24) {
		size, sourceOffset = net.IPv6len, 8
	}
	mask := net.CIDRMask(8*length, 8*size)
	switch {
	case mask != nil && offset == sourceOffset:
		return &loadedAddress{into: &r.Sources, mask: mask}
	case mask != nil && offset == sourceOffset+size:
		return &loadedAddress{into: &r.Destinations, mask: mask}
	}
	return nil
}

// padded returns a constant with the size of the address.
func (a *loadedAddress) padded(constant []byte) []byte {
	whole := make([]byte, len(a.mask))
	copy(whole, constant)
	return whole
}

func (a *loadedAddress) add(found []netip.Prefix) {
	*a.into = append(*a.into, found...)
}

func (p *nftParser) parse(r *firewallRule, family byte, expressions []byte) {
	var (
		address    *loadedAddress
		loadedLink bool
		constants  = map[int][]byte{} // by register
	)
	for _, element := range attributes(expressions) {
		expression := fieldsOf(element)
		name := expression.text(unix.NFTA_EXPR_NAME)
		raw := expression[unix.NFTA_EXPR_DATA]
		f := fieldsOf(raw)
		if address != nil && p.test(r, family, address, name, f) {
			continue
		}
		address = nil
		switch name {
		case "counter":
			continue
		case "payload":
			if address = r.loadedBy(f); address != nil {
				continue
			}
		case "match", "target": // The two number their attributes alike.
			r.addExtension(f.text(unix.NFTA_MATCH_NAME), f.number(unix.NFTA_MATCH_REV), f[unix.NFTA_MATCH_INFO])
			continue
		case "cmp":
			if loadedLink && f.number(unix.NFTA_CMP_OP) == unix.NFT_CMP_NEQ {
				r.sparesLink = true
			}
		case "immediate":
			constants[f.number(unix.NFTA_IMMEDIATE_DREG)] = f.data(unix.NFTA_IMMEDIATE_DATA)
		case "nat":
			if to := addrOf(constants[f.number(unix.NFTA_NAT_REG_ADDR_MIN)]); f.number(unix.NFTA_NAT_TYPE) == unix.NFT_NAT_DNAT {
				r.Destinations = append(r.Destinations, span(to, to)...)
			}
		}
		loadedLink = name == "meta" && slices.Contains([]int{unix.NFT_META_IIFNAME, unix.NFT_META_OIFNAME}, f.number(unix.NFTA_META_KEY))
		r.shape = append(append(r.shape, name...), raw...)
	}
}

// test takes an expression that works on the loaded address, and reports whether it is one.
func (p *nftParser) test(r *firewallRule, family byte, address *loadedAddress, name string, f fields) bool {
	switch name {
	case "bitwise":
		address.mask = address.padded(f.data(unix.NFTA_BITWISE_MASK))
	case "cmp":
		value := address.padded(f.data(unix.NFTA_CMP_DATA))
		operator := f.number(unix.NFTA_CMP_OP)
		r.shape = append(r.shape, byte(operator))
		switch operator {
		case unix.NFT_CMP_EQ, unix.NFT_CMP_NEQ:
			address.add(masked(value, address.mask))
		case unix.NFT_CMP_GTE:
			address.from = addrOf(value)
		case unix.NFT_CMP_LTE:
			address.add(span(address.from, addrOf(value)))
		}
	case "range":
		address.add(span(addrOf(f.data(unix.NFTA_RANGE_FROM_DATA)), addrOf(f.data(unix.NFTA_RANGE_TO_DATA))))
	case "lookup":
		address.add(p.members(nftSet{family, r.Table, f.text(unix.NFTA_LOOKUP_SET)}))
	default:
		return false
	}
	return true
}

// members returns the ranges in a set of addresses.
func (p *nftParser) members(set nftSet) []netip.Prefix {
	if known, read := p.sets[set]; read {
		return known
	}
	selectors := slices.Concat(
		nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_TABLE, nl.ZeroTerminated(set.table)).Serialize(),
		nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_SET, nl.ZeroTerminated(set.name)).Serialize(),
	)
	var starts, ends []netip.Addr
	err := dumpNftables(unix.NFT_MSG_GETSETELEM, set.family, selectors, func(_ byte, f fields) {
		for _, element := range attributes(f[unix.NFTA_SET_ELEM_LIST_ELEMENTS]) {
			e := fieldsOf(element)
			if key := addrOf(e.data(unix.NFTA_SET_ELEM_KEY)); e.number(unix.NFTA_SET_ELEM_FLAGS)&unix.NFT_SET_ELEM_INTERVAL_END != 0 {
				ends = append(ends, key)
			} else {
				starts = append(starts, key)
			}
		}
	})
	p.failure = cmp.Or(p.failure, err)

	// An interval is two elements: its first address, and the one after its last.
	slices.SortFunc(ends, netip.Addr.Compare)
	var members []netip.Prefix
	for _, first := range starts {
		last := first
		if i, _ := slices.BinarySearchFunc(ends, first.Next(), netip.Addr.Compare); i < len(ends) {
			last = ends[i].Prev()
		}
		members = append(members, span(first, last)...)
	}
	p.sets[set] = local(members)
	return p.sets[set]
}
