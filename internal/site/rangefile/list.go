package rangefile

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/routes/host"
)

// A role says whether an entry is a container, which only groups others. One for a site or a region counts,
// since its free parts are promised. One for a whole private range says only that such addresses are used.
type role int

const (
	// unstated is a container if it has other ranges inside it.
	unstated role = iota
	container
	// inUse is a cloud's network, all of which is routed to the cloud.
	inUse
)

// A list collects the ranges of one file, in any format.
type list struct {
	ranges []settings.Range
	index  map[netip.Prefix]int
	room   int

	private []netip.Prefix
	// wide holds the ranges of no stated role that cover one of private.
	wide []netip.Prefix

	omitted []tally
	// tooWide counts the default routes and the containers among the omitted.
	tooWide int
}

// A tally counts what is left out for one reason.
type tally struct {
	reason, first string
	count         int
}

func newList(room int) *list {
	return &list{room: room, index: map[netip.Prefix]int{}, private: host.Private()}
}

var errTooMany = fmt.Errorf("that is past the limit of %d ranges in all files; leave out those that lie inside wider ones",
	settings.MaxEntries)

// add takes the ranges of one entry.
func (l *list) add(prefixes []netip.Prefix, label string, role role) error {
	label = tidy(label)
	for _, p := range prefixes {
		isWide := slices.ContainsFunc(l.private, func(private netip.Prefix) bool { return cidr.Covers(p, private) })
		i, repeated := l.index[p]
		switch {
		case isDefaultRoute(p):
			l.leaveOutWide(p, "as a default route")
		case role == container && (isWide || p.Bits() < 8):
			l.leaveOutWide(p, asContainer)
		case repeated && l.ranges[i].Label == "":
			l.ranges[i].Label = label
		case repeated:
		case len(l.ranges) >= l.room:
			return errTooMany
		default:
			l.index[p] = len(l.ranges)
			l.ranges = append(l.ranges, settings.Range{Prefix: p, Label: label})
			if isWide && role == unstated {
				l.wide = append(l.wide, p)
			}
		}
	}
	return nil
}

const maxLabel = 80

// tidy makes a label of the text beside a range.
func tidy(label string) string {
	label = strings.TrimFunc(label, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`#,;:|-"'`, r) })
	return fmt.Sprintf("%.*s", maxLabel, strings.Join(strings.Fields(label), " "))
}

// isDefaultRoute is true of the two halves that a VPN makes of one, too.
func isDefaultRoute(p netip.Prefix) bool { return p.Bits() <= 1 }

const asContainer = "as a container of narrower ranges"

func (l *list) leaveOutWide(p netip.Prefix, reason string) {
	l.tooWide++
	l.leaveOut(p.String(), reason)
}

// maxReasons bounds the notes of a file, whose columns may be many.
const maxReasons = 10

// leaveOut notes that a rule leaves out a piece of the file.
func (l *list) leaveOut(piece, reason string) {
	i := slices.IndexFunc(l.omitted, func(t tally) bool { return t.reason == reason })
	if i >= 0 {
		l.omitted[i].count++
	} else if len(l.omitted) < maxReasons || reason == asContainer {
		l.omitted = append(l.omitted, tally{reason, text.Plain(fmt.Sprintf("%.*s", maxLabel, piece)), 1})
	}
}

// dropContainers leaves out each range that covers a whole private one and has other networks inside it.
func (l *list) dropContainers() {
	var containers []netip.Prefix
	for _, wide := range l.wide {
		isInside := func(r settings.Range) bool {
			return r.Prefix != wide && !r.Prefix.IsSingleIP() && cidr.Covers(wide, r.Prefix)
		}
		if slices.ContainsFunc(l.ranges, isInside) {
			containers = append(containers, wide)
			l.leaveOutWide(wide, asContainer)
		}
	}
	l.ranges = slices.DeleteFunc(l.ranges, func(r settings.Range) bool { return slices.Contains(containers, r.Prefix) })
}

// file returns what the list comes to, once the whole file is read.
func (l *list) file(path string) (settings.RangeFile, error) {
	l.dropContainers()
	if len(l.ranges) == 0 && l.tooWide > 0 {
		return settings.RangeFile{}, fmt.Errorf(
			"%s has only default routes and containers, which would shut everything; list the ranges that are in use", path)
	}
	if len(l.ranges) == 0 {
		return settings.RangeFile{}, fmt.Errorf("%s has no range; write it again, or remove it", path)
	}
	file := settings.RangeFile{Path: path, Ranges: l.ranges, LeftOut: l.tooWide}
	for _, t := range l.omitted {
		file.Notes = append(file.Notes, t.String())
	}
	return file, nil
}

func (t tally) String() string {
	if t.count == 1 {
		return fmt.Sprintf("%s is left out %s", t.first, t.reason)
	}
	return fmt.Sprintf("%s and %d more are left out %s", t.first, t.count-1, t.reason)
}
