package settings

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/text"
)

// An Op is what an edit does with its value.
type Op string

// The ops. Add and Remove are for lists.
const (
	Assign Op = "="
	Add    Op = "+="
	Remove Op = "-="
)

// An Edit is one argument of the set command.
type Edit struct {
	Name  Name   `json:"name"`
	Op    Op     `json:"op"`
	Value string `json:"value"`
}

// ParseEdit parses NAME=VALUE, NAME+=VALUE or NAME-=VALUE, and checks the value.
func ParseEdit(s string) (Edit, error) {
	name, value, found := strings.Cut(s, "=")
	if !found {
		return Edit{}, fmt.Errorf("%s is not NAME=VALUE; quote a value that has spaces, and write NAME= for the default", text.Quote(s))
	}
	e := Edit{Name(name), Assign, value}
	for _, op := range []Op{Add, Remove} {
		if name, found := strings.CutSuffix(name, string(op[0])); found {
			e.Name, e.Op = Name(name), op
		}
	}
	_, err := e.Name.entries(value)
	return e, err
}

// Check says what is wrong with a value of the setting, if anything is.
func (n Name) Check(value string) error {
	_, err := n.entries(value)
	return err
}

// Same reports whether two values are good, and differ at most in spelling.
func (n Name) Same(a, b string) bool {
	first, errA := n.entries(a)
	second, errB := n.entries(b)
	return errA == nil && errB == nil && slices.Equal(first, second)
}

// An entry is a part of a value, in the one spelling that is stored.
type entry struct {
	text string
	span netip.Prefix // if the setting is a list
}

func poolEntries(pools []Pool) (entries []entry) {
	for _, p := range pools {
		entries = append(entries, entry{p.String(), p.Base})
	}
	return entries
}

func (n Name) entries(value string) (entries []entry, err error) {
	switch n {
	case Pools:
		var pools []Pool
		pools, err = givenPools(value)
		entries = poolEntries(pools)
	case Exclude, IgnoreRoutes, AllowOverlap:
		var prefixes []netip.Prefix
		prefixes, err = ParseList(value)
		for _, p := range prefixes {
			entries = append(entries, entry{p.String(), p})
		}
	case LogLevel:
		_, err = parseLevel(value)
		entries = []entry{{text: strings.ToLower(strings.Join(fields(value), ""))}}
	case Metrics:
		value, err = ParseListenAddress(value)
		entries = []entry{{text: value}}
	case AutoMove:
		var on bool
		if on, err = ParseSwitch(value); len(fields(value)) > 0 {
			entries = []entry{{text: strconv.FormatBool(on)}}
		}
	default:
		return nil, unknown(n)
	}
	if err != nil {
		return nil, fmt.Errorf("bad setting %s: %w", n, err)
	}
	return entries, nil
}

// apply returns the value that the edit makes of the current one.
func (e Edit) apply(current string) (string, error) {
	entries, err := e.Name.entries(e.Value)
	if err == nil && e.Op != Assign {
		entries, err = e.editList(current, entries)
	}
	var parts []string
	for _, entry := range entries {
		parts = append(parts, entry.text)
	}
	return strings.Join(parts, ","), err
}

func (e Edit) editList(current string, given []entry) ([]entry, error) {
	if e.Name == LogLevel || slices.Contains(AgentNames(), e.Name) || e.Op != Add && e.Op != Remove {
		return nil, fmt.Errorf("%s takes no %s; write %[1]s=VALUE", e.Name, text.Quote(string(e.Op)))
	}
	before, err := e.Name.entries(current)
	if err != nil {
		return nil, fmt.Errorf("%w; give the whole list, with %s=", err, e.Name)
	}
	isIPv4 := func(en entry) bool { return en.span.Addr().Is4() }
	list := slices.Clone(before)
	// The default pools are in force, so they are what is edited.
	editsDefaults := e.Name == Pools && !slices.ContainsFunc(list, isIPv4) && slices.ContainsFunc(given, isIPv4)
	if editsDefaults {
		list = append(poolEntries(defaultPoolsAsUsed()), list...)
	}

	unedited := slices.Clone(list)
	for _, g := range given {
		same := slices.IndexFunc(list, func(en entry) bool { return en.span == g.span })
		near := slices.IndexFunc(list, func(en entry) bool { return en.span.Overlaps(g.span) })
		switch {
		case e.Op == Add && same >= 0:
			list[same] = g
		case e.Op == Add:
			list = append(list, g)
		case same >= 0:
			list = slices.DeleteFunc(list, func(en entry) bool { return en.span == g.span })
		case near >= 0:
			return nil, fmt.Errorf("%s has no entry %s, but it has %s; only a whole entry can be removed", e.Name, g.span, list[near].span)
		}
	}
	switch {
	case slices.Equal(list, unedited):
		return before, nil
	case e.Name == Pools && slices.ContainsFunc(given, isIPv4) && !slices.ContainsFunc(list, isIPv4):
		return nil, fmt.Errorf("that would leave %s no IPv4 pool; add another first, or write %[1]s= for the defaults", e.Name)
	}
	return list, nil
}
