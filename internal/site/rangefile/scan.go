package rangefile

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"go4.org/netipx"
	"golang.org/x/text/unicode/norm"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

type kind int

const (
	// single is an address with no length. A mask elsewhere in its row may yet make a network of it.
	single kind = iota
	// network is a CIDR.
	network
	// span is FIRST-LAST.
	span
	// mask is a netmask or a prefix length that stands apart from its address.
	mask
	// unclear is meant for a range, and cannot be read.
	unclear
)

// A mention is a piece of a cell that is meant for an address or a range.
type mention struct {
	kind kind
	text string
	// addresses are what the mention stands for. Of an unclear mention they are the ones that can be made out, if any.
	addresses netipx.IPRange
	// fault says why it cannot count as it is written.
	fault error

	// before is the cell's text between the previous mention and this one, and after is that up to the next range.
	before, after string
	// column and nextCell place it in a table.
	column   int
	nextCell string
}

func (m mention) isRange() bool { return m.kind == network || m.kind == span }
func (m mention) isIPv6() bool  { return strings.Contains(m.text, ":") }

// scan returns all mentions in the text of a cell.
func scan(cell string) (mentions []mention) {
	if !strings.ContainsFunc(cell, isAddressMark) {
		return nil
	}
	cell = normalize(cell)
	var starts, ends []int
	for at := 0; ; {
		word, found := nextAddress(cell, at)
		if !found {
			break
		}
		m, end := readMention(cell, word)
		m.before = cell[at:word.start]
		mentions = append(mentions, m)
		starts = append(starts, word.start)
		ends = append(ends, end)
		at = end
	}
	nextRange := len(cell)
	for i := len(mentions) - 1; i >= 0; i-- {
		mentions[i].after = cell[ends[i]:nextRange]
		if mentions[i].isRange() {
			nextRange = starts[i]
		}
	}
	return mentions
}

// isAddressMark is true of a character that no address can do without, or that normalize may turn into one.
func isAddressMark(r rune) bool { return r == '.' || r == ':' || r > unicode.MaxASCII }

// normalize undoes what word processors and input methods do to an address:
// they add spaces that do not break and marks of no width, or make its digits wide.
func normalize(cell string) string {
	return strings.Map(func(r rune) rune {
		if r > unicode.MaxASCII && unicode.Is(unicode.Cf, r) {
			return -1
		}
		return r
	}, norm.NFKC.String(cell))
}

func startsWithAddress(cell string) bool {
	mentions := scan(cell)
	return len(mentions) > 0 && mentions[0].before == ""
}

// An addressWord is a place in a cell that is meant for an address.
type addressWord struct {
	start, end int
	// addr is the address that can be made out in the word, if any, and exact says that the word has nothing else.
	addr  netip.Addr
	exact bool
}

// meantAsAddress matches addresses, mistyped ones, and shorthands such as 10.30.x.x and 10.30/16.
// Dates, versions and decimals have fewer than four parts, so a shorthand must show more than its digits.
var meantAsAddress = regexp.MustCompile(`(?i)` + strings.Join([]string{
	`\b(f[cd][\da-f]{2}|[23][\da-f]{3}):[\da-fx*]{0,4}:[\da-f:]*`,
	`\d+(\.[\dx*?]+){3,}`,
	`\b(10|100|172|192)(\.\d{1,3})*\.[x*?]`,
	`\b(10|100|172|192|\d{1,3}\.\d{1,3})\.\d{1,3}/`,
	`\b(172|192)\.\d+\.\d+`,
}, "|"))

// octetRanges matches the notation of port scanners, as in 10.30.0-255.0-255.
var octetRanges = regexp.MustCompile(`^(10|100|172|192)(\.\d{1,3}(-\d{1,3})?){3}($|[^\d.])`)

// nextAddress finds the first word of a cell, from an offset on, that is meant for an address.
func nextAddress(cell string, at int) (_ addressWord, found bool) {
	for at < len(cell) {
		start, end := nextWord(cell, at)
		at = end
		word := cell[start:end]
		if !strings.ContainsAny(word, ".:") {
			continue
		}
		hasLength := strings.HasPrefix(cell[end:], "/")
		if addr, err := netip.ParseAddr(word); err == nil && (hasLength || !isOtherNotation(word)) {
			return addressWord{start, end, addr, true}, true
		}
		if strings.HasPrefix(cell[end:], "-") && octetRanges.MatchString(cell[start:]) {
			return addressWord{start: start, end: end}, true
		}
		if hasLength {
			word += "/"
		}
		if len(word) < len("10.x") || !hasLength && !mayBeShorthand(word) {
			continue
		}
		match := meantAsAddress.FindStringIndex(word)
		if match == nil {
			continue
		}
		addr, err := netip.ParseAddr(word[match[0]:match[1]])
		if strings.HasSuffix(word[:match[0]], ":") { // as in LAN:10.20.0.0/16
			start += match[0]
		}
		return addressWord{start, end, addr, err == nil && cell[start:end] == word[match[0]:match[1]]}, true
	}
	return addressWord{}, false
}

// mayBeShorthand spares meantAsAddress the decimals, of which a table may have several in each row.
func mayBeShorthand(word string) bool {
	return strings.Count(word, ".") > 1 || strings.ContainsAny(word, ":xX*?")
}

// otherNotation matches what parses as IPv6 by chance: a path such as Cafe::A, and a hardware address of eight bytes.
var otherNotation = regexp.MustCompile(`^(\D*|(\w\w:){7}\w\w)$`)

func isOtherNotation(word string) bool {
	return strings.Contains(word, ":") && otherNotation.MatchString(word)
}

// nextWord returns the bounds of the next run of letters, digits and an address's marks, less the punctuation of a sentence.
func nextWord(cell string, at int) (start, end int) {
	start = at
	for start < len(cell) && (!isWordByte(cell[start]) || cell[start] == '.') {
		start++
	}
	end = start
	for end < len(cell) && isWordByte(cell[end]) && !strings.HasPrefix(cell[end:], "..") {
		end++
	}
	word := cell[start:end]
	if len(word) > 1 && strings.ContainsAny(word[len(word)-1:], ".:") && !strings.HasSuffix(word, "::") {
		end--
	}
	return start, end
}

func isWordByte(b byte) bool {
	return '0' <= b && b <= '9' || 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' || strings.IndexByte(".:*?", b) >= 0
}

var (
	spanMark = regexp.MustCompile(`^\s*([\p{Pd}−~]+|\.{2,}|(?i:to))\s*$`)
	// moreDigits matches what goes on where a range should end, as in 10.30.0.0/24-255, and a zone.
	moreDigits = regexp.MustCompile(`^(\s*[/\\]\s*\d|[\p{Pd}−~+]\d|\s*\.{2,}\s*\d|%\w)`)
)

// readMention reads the mention that starts with a word, and returns where it ends.
func readMention(cell string, word addressWord) (m mention, end int) {
	m = mention{kind: single, text: cell[word.start:word.end], addresses: netipx.IPRangeFrom(word.addr, word.addr)}
	end = word.end
	if rest, hasLength := strings.CutPrefix(strings.TrimLeft(cell[end:], " "), "/"); hasLength {
		var start int
		start, end = nextWord(cell, len(cell)-len(rest))
		m = m.withLength(cell[start:end])
	} else if last, found := spanEnd(cell, word); found {
		end = last.end
		m = spanOf(cell[word.start:end], word.addr, last.addr)
	} else if word.exact && strings.HasPrefix(m.text, "255.") {
		m.kind = mask
	} else {
		_, m.fault = cidr.ParseRange(m.text)
	}

	if !word.exact {
		m.kind = unclear
	}
	if moreDigits.MatchString(cell[end:]) {
		_, end = nextWord(cell, end)
		m.kind = unclear
		m.text = cell[word.start:end]
		m.fault = fmt.Errorf("%s is not one range; write it like 10.20.0.0/16, or like 10.20.0.10-10.20.0.99", text.Quote(m.text))
	}
	return m, end
}

// spanEnd finds the last address of a span that starts with a word.
func spanEnd(cell string, first addressWord) (_ addressWord, found bool) {
	last, found := nextAddress(cell, first.end)
	return last, found && first.exact && last.exact && spanMark.MatchString(cell[first.end:last.start])
}

func spanOf(spelt string, first, last netip.Addr) mention {
	m := mention{kind: span, text: spelt, addresses: netipx.IPRangeFrom(first, last)}
	if !m.addresses.IsValid() {
		m.fault = fmt.Errorf("%s is not a span of addresses; write it like 10.20.0.10-10.20.0.99", text.Quote(spelt))
	}
	return m
}

// withLength returns the network of a single address and a prefix length or a netmask.
func (m mention) withLength(length string) mention {
	m.kind = network
	m.text += "/" + lengthOf(length)
	prefix, err := cidr.ParseRange(m.text)
	if err != nil {
		prefix, _ = netip.ParsePrefix(m.text) // It may only have host bits set.
	}
	if prefix.IsValid() {
		m.addresses = netipx.RangeOfPrefix(prefix)
	}
	m.fault = err
	return m
}

// lengthOf returns the prefix length of a netmask such as 255.255.0.0, and anything else as it is.
func lengthOf(netmask string) string {
	if !strings.Contains(netmask, ".") {
		return netmask
	}
	length, size := net.IPMask(net.ParseIP(netmask).To4()).Size()
	if size == 0 {
		return netmask
	}
	return strconv.Itoa(length)
}
