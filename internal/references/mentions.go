package references

import (
	"net/netip"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"safe-ipam/internal/cidr"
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
		start := at + match[0]
		addrEnd := at + match[3]
		end := at + match[1]
		addr, err := netip.ParseAddr(text[start:addrEnd])
		if err != nil || addr.Is6() && !standsAlone(text, start, addrEnd) {
			// An address may follow a colon, as in web:fd00::5 and in tcp:80:10.0.0.5.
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
			found = append(found, Mention{Written: cidr.Single(addr), Start: start, End: addrEnd})
		}
		at = end
	}
	return found
}

// standsAlone reports whether what looks like an IPv6 address neither ends a word nor runs into an IPv4 address.
func standsAlone(text string, start, end int) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:start])
	rest, hasDot := strings.CutPrefix(text[end:], ".")
	after, _ := utf8.DecodeRuneInString(rest)
	return !unicode.IsLetter(before) && !unicode.IsDigit(before) && (!hasDot || !unicode.IsDigit(after))
}

func rangesIn(value string) (found []netip.Prefix) {
	for _, m := range MentionsIn(value) {
		found = append(found, m.Written.Masked())
	}
	return found
}
