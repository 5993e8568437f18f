package references

import (
	"net/netip"
	"regexp"
	"strings"

	"safe-ipam/ipam/ranges"
)

// A Mention is an address or a range in a text.
type Mention struct {
	// Written is as the text has it: a single address, or a range that may have host bits.
	Written netip.Prefix
	// HasLength says that the text has a prefix length. Start and End enclose all of it.
	HasLength  bool
	Start, End int
}

// addressLike matches a run of the characters that an address and a prefix length are made of.
var addressLike = regexp.MustCompile(`(\d+(?:\.\d+){3,}|[[:xdigit:]]{0,4}:[[:xdigit:]]{0,4}:[[:xdigit:]:]{0,48})(/\d+)?`)

// MentionsIn returns the addresses and ranges in any text, such as a URL or a list.
func MentionsIn(text string) (found []Mention) {
	for at := 0; at < len(text); {
		match := addressLike.FindStringSubmatchIndex(text[at:])
		if match == nil {
			break
		}
		start, addrEnd, end := at+match[0], at+match[3], at+match[1]
		addr, err := netip.ParseAddr(text[start:addrEnd])
		if isHeadOfIPv4 := strings.HasPrefix(text[addrEnd:], ".") && strings.Contains(text[start:addrEnd], ":"); err != nil || isHeadOfIPv4 && isDigitAt(text, addrEnd+1) {
			// An address may follow a colon, as in db:fd00::5 and in tcp:80:10.0.0.5.
			at = end
			if colon := strings.IndexByte(text[start:addrEnd], ':'); colon >= 0 {
				at = start + colon + 1
			}
			continue
		}
		// What follows the slash may also be a URL's path, as in redis://172.18.0.1/0.
		if p, err := netip.ParsePrefix(text[start:end]); err == nil && (p.Bits() >= 7 || p == p.Masked()) {
			found = append(found, Mention{Written: p, HasLength: true, Start: start, End: end})
		} else {
			found = append(found, Mention{Written: ranges.Single(addr), Start: start, End: addrEnd})
		}
		at = end
	}
	return found
}

func isDigitAt(text string, i int) bool {
	return i < len(text) && '0' <= text[i] && text[i] <= '9'
}

func rangesIn(value string) (found []netip.Prefix) {
	for _, m := range MentionsIn(value) {
		found = append(found, m.Written.Masked())
	}
	return found
}
