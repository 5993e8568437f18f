package settings

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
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
	e.Value = e.Name.absolute(value)
	return e, e.Name.Check(value)
}

// absolute returns a value that means the same to a process in another directory.
func (n Name) absolute(value string) string {
	if n != ExcludeFrom || value == None {
		return value
	}
	return strings.Join(parsePaths(value), ",")
}

// Check says what is wrong with a value of the setting, if anything is.
func (n Name) Check(value string) error {
	_, err := n.entries(value)
	return err
}

// Same reports whether two values are good, and have the same effect.
func (n Name) Same(a, b string) bool {
	effect := func(value string) (string, bool) {
		entries, err := n.entries(value)
		if n != Pools { // Only their order matters.
			slices.SortFunc(entries, func(e, f entry) int { return strings.Compare(e.text, f.text) })
		}
		return cmp.Or(spell(slices.Compact(entries)), map[Name]string{
			Mode:        string(Enforce),
			LogLevel:    "info",
			ProtectHost: "false",
		}[n]), err == nil
	}
	first, firstOK := effect(a)
	second, secondOK := effect(b)
	return firstOK && secondOK && first == second
}

// Sum returns the value of a setting that is given several times. A list adds up.
func (n Name) Sum(values []string) (string, error) {
	d := newDraft(n, "")
	for _, value := range values {
		if err := d.apply(Edit{n, Assign, value}); err != nil {
			return "", err
		}
	}
	return d.value()
}

// None is the value that empties a list where an empty one would be ignored.
const None = "none"

// MaxEntries bounds a list, and the ranges of all files together.
const MaxEntries = 100_000

// An entry is a part of a value, in the one spelling that is stored.
type entry struct {
	text      string
	cidr.Pool // Its base is the range, in any list.
}

// key is the same for two entries of which a list holds only one.
func (e entry) key() string {
	if e.Base.IsValid() {
		return e.Base.String()
	}
	return e.text
}

func texts(entries []entry) []string {
	all := make([]string, len(entries))
	for i, e := range entries {
		all[i] = e.text
	}
	return all
}

func spell(entries []entry) string {
	return strings.Join(texts(entries), ",")
}

func spans(entries []entry) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(entries))
	for i, e := range entries {
		prefixes[i] = e.Base
	}
	return prefixes
}

func poolEntries(pools []cidr.Pool) (entries []entry) {
	for _, p := range pools {
		entries = append(entries, entry{p.String(), p})
	}
	return entries
}

// entries returns the good ranges of a bad list too, so that one slip does not lift the rest.
func (n Name) entries(value string) (entries []entry, err error) {
	if n.IsList() && value == None {
		return nil, nil
	}
	switch n {
	case Pools:
		var pools []cidr.Pool
		pools, err = parsePools(value)
		entries = poolEntries(pools)
	case ExcludeFrom:
		for _, path := range parsePaths(value) {
			entries = append(entries, entry{text: path})
		}
	case Mode:
		var mode ModeValue
		mode, err = parseMode(value)
		entries = []entry{{text: string(mode)}}
	case Exclude, ExcludeExcept, IgnoreRoutes, AllowOverlap:
		var prefixes []netip.Prefix
		prefixes, err = cidr.ParseList(value)
		for _, p := range prefixes {
			entries = append(entries, entry{p.String(), cidr.Pool{Base: p}})
		}
	case LogLevel:
		var level logrus.Level
		level, err = parseLevel(value)
		if len(text.Fields(value)) > 0 {
			entries = []entry{{text: level.String()}}
		}
	case Metrics:
		value, err = ParseListenAddress(value)
		entries = []entry{{text: value}}
	case AutoMove, ProtectHost:
		var on bool
		on, err = ParseSwitch(value)
		if len(text.Fields(value)) > 0 {
			entries = []entry{{text: strconv.FormatBool(on)}}
		}
	default:
		return nil, unknown(n)
	}
	if err != nil {
		err = fmt.Errorf("bad setting %s: %w", n, err)
	}
	return entries, err
}

// Edited makes all of the edits, or fails.
func (s Stored) Edited(edits []Edit) (Stored, error) {
	s = s.clone()
	inForce, drafts := s.InForce(), map[Name]*draft{}
	for _, e := range edits {
		if drafts[e.Name] == nil {
			drafts[e.Name] = newDraft(e.Name, inForce[e.Name])
			if s.Lost && e.Name == Exclude {
				drafts[e.Name].unknown = errLost
				s.Lost = false
			}
		}
		if err := drafts[e.Name].apply(e); err != nil {
			return Stored{}, err
		}
	}
	for name, d := range drafts {
		switch value, err := d.value(); {
		case err != nil:
			return Stored{}, err
		case name.Same(value, s.beneathSet()[name]):
			delete(s.Set, name)
		case !name.Same(value, inForce[name]):
			s.Set[name] = value
		}
	}
	return s, nil
}

// A draft is a value under edit. No edit costs more than its own length.
type draft struct {
	name     Name
	entries  []entry // A removed one is zero.
	index    map[string][]int
	unknown  error // why the value before the edits cannot be built upon
	assigned bool
	missed   []netip.Prefix // the ranges that were to be removed, and were not there

	// The default pools are in force while there is no other IPv4 one, so they are what is edited.
	hasIPv4, tookDefaults bool
}

func newDraft(name Name, current string) *draft {
	entries, err := name.entries(current)
	d := &draft{name: name, index: map[string][]int{}, unknown: err}
	d.add(entries)
	return d
}

func (d *draft) add(entries []entry) {
	for _, e := range entries {
		d.index[e.key()] = append(d.index[e.key()], len(d.entries))
		d.entries = append(d.entries, e)
		d.hasIPv4 = d.hasIPv4 || isIPv4(e)
	}
}

func isIPv4(e entry) bool { return e.Base.Addr().Is4() }

// editableDefaults has the pool that the built-in driver has too go last, as it does in the choice of a block.
func editableDefaults() []entry {
	pools := poolEntries(ipam.DefaultPools())
	return []entry{pools[0], pools[2], pools[1]}
}

func (d *draft) apply(e Edit) error {
	given, err := d.name.entries(e.Value)
	switch {
	case err != nil:
		return err
	case e.Op == Assign:
		if !d.assigned || !d.name.IsList() { // A list that is given twice adds up.
			*d = draft{name: d.name, index: map[string][]int{}, assigned: true}
		}
		d.add(given)
		return nil
	case !d.name.IsList() || e.Op != Add && e.Op != Remove:
		return fmt.Errorf("%s takes no %s; write %[1]s=VALUE", d.name, text.Quote(string(e.Op)))
	case d.unknown != nil:
		return fmt.Errorf("%w; give the whole list, with %s=", d.unknown, d.name)
	case d.name == Pools && !d.hasIPv4 && slices.ContainsFunc(given, isIPv4):
		d.add(editableDefaults())
		d.tookDefaults = true
	}
	for _, g := range given {
		switch places := d.index[g.key()]; {
		case e.Op == Add && places != nil:
			d.entries[places[0]] = g
		case e.Op == Add:
			d.add([]entry{g})
		case places == nil:
			d.missed = append(d.missed, g.Base)
		default:
			for _, i := range places {
				d.entries[i] = entry{}
			}
			delete(d.index, g.key())
		}
	}
	return nil
}

func (d *draft) value() (string, error) {
	list := slices.DeleteFunc(d.entries, func(e entry) bool { return e.text == "" })
	left := cidr.SetOf(spans(list)...)
	if i := slices.IndexFunc(d.missed, left.Overlaps); i >= 0 {
		near := list[slices.IndexFunc(spans(list), d.missed[i].Overlaps)]
		return "", fmt.Errorf("%s has no entry %s, but it has %s; only a whole entry can be removed", d.name, d.missed[i], near.Base)
	}
	switch ipv4 := slices.DeleteFunc(slices.Clone(list), func(e entry) bool { return !isIPv4(e) }); {
	case len(list) > MaxEntries:
		return "", fmt.Errorf("%s would have more than the limit of %d entries; give fewer and wider ranges", d.name, MaxEntries)
	case d.name == Pools && d.hasIPv4 && len(ipv4) == 0:
		return "", fmt.Errorf("that would leave %s no IPv4 pool; add another first, or write %[1]s= for the defaults", d.name)
	case d.tookDefaults && slices.Equal(ipv4, editableDefaults()):
		list = slices.DeleteFunc(list, isIPv4)
	}
	return spell(list), nil
}

// Assignments returns the edits that give the settings these values.
func (raw Raw) Assignments() (edits []Edit) {
	for name, value := range raw {
		edits = append(edits, Edit{Name: name, Op: Assign, Value: value})
	}
	return edits
}
