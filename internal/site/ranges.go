package site

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"go4.org/netipx"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes/host"
)

// A list collects the ranges of one file, in any format.
type list struct {
	settings.RangeFile
	room  int
	index map[netip.Prefix]int
}

var errTooMany = fmt.Errorf("that is past the limit of %d ranges in all files; leave out those that lie inside wider ones", settings.MaxEntries)

func parseRanges(path, content string, room int) (settings.RangeFile, error) {
	l := &list{settings.RangeFile{Path: path}, room, map[netip.Prefix]int{}}
	parse := l.parseTable
	if isJSON(content) || strings.HasSuffix(path, ".json") {
		parse = l.parseJSON
	} else if isText(content) {
		parse = l.parseText
	}
	switch err := parse(content); {
	case err != nil:
		return settings.RangeFile{}, fmt.Errorf("%s: %w", path, err)
	case len(l.Ranges) == 0 && l.LeftOut > 0:
		return settings.RangeFile{}, fmt.Errorf("%s has only default routes and containers, which would shut everything; list the ranges that are in use", path)
	case len(l.Ranges) == 0:
		return settings.RangeFile{}, fmt.Errorf("%s has no range; write it again, or remove it", path)
	}
	return l.RangeFile, nil
}

// add takes ranges that have one label. A container is an entry that only groups others. One for a site or a region
// counts, since its free parts are promised. One for a whole private range says only that such addresses are used.
func (l *list) add(prefixes []netip.Prefix, label string, container bool) error {
	const maxLabel = 80
	label = fmt.Sprintf("%.*s", maxLabel, strings.Join(strings.Fields(label), " "))
	for _, p := range prefixes {
		switch i, repeated := l.index[p]; {
		case isDefaultRoute(p), container && (p.Bits() < 8 || slices.ContainsFunc(host.Private(), func(private netip.Prefix) bool { return ranges.Covers(p, private) })):
			l.LeftOut++
		case repeated && l.Ranges[i].Label == "":
			l.Ranges[i].Label = label
		case repeated:
		case len(l.Ranges) >= l.room:
			return errTooMany
		default:
			l.index[p], l.Ranges = len(l.Ranges), append(l.Ranges, settings.Range{Prefix: p, Label: label})
		}
	}
	return nil
}

// isDefaultRoute is true of the two halves that a VPN makes of one, too.
func isDefaultRoute(p netip.Prefix) bool { return p.Bits() <= 1 }

// isText reports whether the first line that counts, if there is one, starts with a range and so is no header.
func isText(content string) bool {
	for line := range strings.Lines(content) {
		if line = uncommented(line); line != "" {
			return startsWithAddress(line)
		}
	}
	return true
}

func uncommented(line string) string {
	if line = strings.TrimLeft(strings.TrimSpace(line), `"'`); strings.HasPrefix(line, "#") {
		return ""
	}
	return line
}

// parseText reads one range to a line. The rest of the line is its label.
func (l *list) parseText(content string) error {
	number := 0
	for line := range strings.Lines(content) {
		if number++; uncommented(line) == "" {
			continue
		}
		prefixes, rest, err := cutRange(uncommented(line))
		label := strings.TrimFunc(rest, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`#,;:|-"'`, r) })
		if err == nil && startsWithCIDR(label) {
			err = errors.New("it has more than one range; write one to a line, or give the columns a header")
		}
		if err == nil {
			err = l.add(prefixes, label, false)
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	return nil
}

var (
	// address matches what is meant for one, whether or not it is.
	address = regexp.MustCompile(`\d+\.\d+[./]\d|[[:xdigit:]]*::|[[:xdigit:]]{3,4}:[[:xdigit:]]{1,4}:`)
	// continuation matches what may follow an address: a prefix length, a netmask, or the last address of a span.
	continuation = regexp.MustCompile(`^(?:\s*/\s*([\d.]+)|[\s,;]+(255\.[\d.]+)|\s*[-–]\s*(\d+\.[\d.]+|[[:xdigit:]]*:[[:xdigit:]:]+))`)
)

// cutAddress splits off the leading run of the characters that addresses are made of.
func cutAddress(s string) (word, rest string) {
	rest = strings.TrimLeft(s, "0123456789abcdefABCDEF.:")
	return s[:len(s)-len(rest)], rest
}

func startsWithAddress(s string) bool {
	word, rest := cutAddress(s)
	return strings.ContainsAny(word, ".:") && address.MatchString(s[:len(word)+min(len(rest), 2)])
}

func startsWithCIDR(s string) bool {
	_, rest := cutAddress(s)
	return strings.HasPrefix(rest, "/") && startsWithAddress(s)
}

// cutRange reads the range at the start of s. A span of addresses may take several prefixes.
func cutRange(s string) (_ []netip.Prefix, rest string, _ error) {
	first, rest := cutAddress(s)
	more := continuation.FindStringSubmatch(rest)
	if more == nil {
		more = make([]string, 4)
	}
	spelt, mask, last := first, more[1]+more[2], more[3]
	switch rest = rest[len(more[0]):]; {
	case first == "" || rest != "" && (unicode.IsLetter(rune(rest[0])) && rest[0] < unicode.MaxASCII || strings.ContainsRune("/%*", rune(rest[0]))):
		return nil, "", fmt.Errorf("%s does not start with a range; write it like 10.20.0.0/16, and a comment with #", text.Quote(s))
	case last != "":
		span, err := netipx.ParseIPRange(first + "-" + last)
		if err != nil {
			return nil, "", fmt.Errorf("%s is not a span of addresses; write it like 10.20.0.10-10.20.0.99", text.Quote(first+"-"+last))
		}
		return span.Prefixes(), rest, nil
	case mask != "":
		spelt += "/" + lengthOf(mask)
	case strings.HasSuffix(first, ".0") || strings.HasSuffix(first, "::") || len(rest) > 1 && rest[0] == '-' && unicode.IsDigit(rune(rest[1])):
		// To take it for one address would leave the rest of its network open.
		return nil, "", fmt.Errorf("%s has no prefix length; write it like 10.20.0.0/16, or with /32 for one address", text.Quote(first))
	}
	p, err := settings.ParseRange(spelt)
	return []netip.Prefix{p}, rest, err
}

// lengthOf returns the prefix length of a netmask such as 255.255.0.0, and anything else as it is.
func lengthOf(mask string) string {
	addr, err := netip.ParseAddr(mask)
	if err != nil || !addr.Is4() {
		return mask
	}
	length, size := net.IPMask(addr.AsSlice()).Size()
	if size == 0 {
		return mask
	}
	return strconv.Itoa(length)
}
