package site

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
)

// A table is CSV with a header. Its columns are told by what they hold, so that a header may be in any
// language. Their names only rule out those with the ranges of something else, and settle a tie.
type table struct {
	content   string
	separator rune
	header    []string // in lower case

	mask, status int   // or -1
	columns      []int // of ranges
	labels       []int // the best first
}

var (
	otherRanges = regexp.MustCompile(`master|parent|super|gateway|\bgw\b|route|hop|flat|dns|dhcp|usable|host range|descr|comment|note|remark`)
	maskColumn  = regexp.MustCompile(`length|bits|^cidr$|^prefix$`)
	maskCell    = regexp.MustCompile(`^/?(\d{1,3}|255\.[\d.]+)$`)
)

func (l *list) parseTable(content string) error {
	t := &table{content: content}
	t.findSeparator()
	if err := t.findHeader(); err != nil {
		return err
	}
	if err := t.findColumns(); err != nil {
		return err
	}
	return t.each(func(row []string) error {
		container := strings.EqualFold(cell(row, t.status), "container")
		for _, column := range t.columns {
			prefixes, rest, err := t.rangesAt(row, column)
			if err == nil && prefixes != nil {
				err = l.add(prefixes, cmp.Or(t.label(row), rest), container || cell(t.header, column) == "aggregate")
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// errEnough ends each with no error.
var errEnough = errors.New("enough rows are seen")

// each visits the rows, and adds the line to an error.
func (t *table) each(visit func(row []string) error) error {
	r := csv.NewReader(strings.NewReader(t.content))
	r.Comma, r.Comment, r.FieldsPerRecord, r.TrimLeadingSpace, r.ReuseRecord = t.separator, '#', -1, t.separator != '\t', true
	for {
		row, err := r.Read()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%w; export it again", err)
		}
		if err := visit(row); errors.Is(err, errEnough) {
			return nil
		} else if err != nil {
			line, _ := r.FieldPos(0)
			return fmt.Errorf("line %d: %w", line, err)
		}
	}
}

func cell(row []string, column int) string {
	if column < 0 || column >= len(row) {
		return ""
	}
	return strings.TrimSpace(row[column])
}

// findSeparator takes the one that leaves the most addresses in a cell of their own, and then the most cells.
func (t *table) findSeparator() {
	const sample = 200
	best, most := ',', []int{0, 0}
	for _, t.separator = range ",;\t|" {
		rows, score := 0, []int{0, 0}
		_ = t.each(func(row []string) error { // A wrong one may make any error.
			for i := range row {
				if c := cell(row, i); startsWithAddress(c) && !strings.ContainsAny(c, ",;\t|") {
					score[0]++
				}
			}
			if score[1], rows = score[1]+len(row), rows+1; rows == sample {
				return errEnough
			}
			return nil
		})
		if slices.Compare(score, most) > 0 {
			best, most = t.separator, score
		}
	}
	t.separator = best
}

// findHeader takes the fullest row above the first address. A title has fewer cells.
func (t *table) findHeader() error {
	fullest := 0
	var first []string
	err := t.each(func(row []string) error {
		var names []string
		filled := 0
		for i := range row {
			if names = append(names, strings.ToLower(cell(row, i))); startsWithAddress(names[i]) {
				first = slices.Clone(row)
				return errEnough
			} else if names[i] != "" {
				filled++
			}
		}
		if filled > fullest {
			t.header, fullest = names, filled
		}
		return nil
	})
	t.status, t.mask = slices.IndexFunc(t.header, func(name string) bool { return strings.Contains(name, "status") }), -1
	for i, name := range slices.Backward(t.header) {
		// A column named prefix or CIDR has either ranges or their lengths.
		if strings.Contains(name, "mask") && !startsWithCIDR(cell(first, i)) || maskColumn.MatchString(name) && maskCell.MatchString(cell(first, i)) {
			t.mask = i
		}
	}
	for _, word := range []string{"label", "descr", "name", "site", "scope", "location", "office", "role", "comment", "note", "vlan", "tenant"} {
		for i, name := range t.header {
			if strings.Contains(name, word) && name != "scope type" && name != "scope_type" {
				t.labels = append(t.labels, i)
			}
		}
	}
	return err
}

// rangesAt returns those of a cell, and its text after them. One with no address in it, such as a folder's name, has none.
func (t *table) rangesAt(row []string, column int) (all []netip.Prefix, rest string, _ error) {
	if rest = cell(row, column); !strings.ContainsAny(rest, ".:") || !address.MatchString(rest) {
		return nil, "", nil
	}
	if _, err := netip.ParseAddr(rest); err == nil && cell(row, t.mask) != "" {
		rest += "/" + strings.TrimPrefix(cell(row, t.mask), "/")
	}
	for more := true; more; more = startsWithCIDR(rest) {
		prefixes, after, err := cutRange(rest)
		if err != nil {
			return nil, "", err
		}
		all, rest = append(all, prefixes...), strings.TrimLeft(after, " \t\n,;")
	}
	return all, rest, nil
}

// findColumns takes, for each address family, the one column with networks in it. An address is no network.
func (t *table) findColumns() error {
	found, rows := map[bool][]int{}, 0
	var firstErr error
	err := t.each(func(row []string) error {
		for i := range row {
			if i == t.mask || slices.Contains(found[false], i) && !strings.Contains(row[i], ":") || !startsWithAddress(cell(row, i)) {
				continue
			}
			prefixes, _, err := t.rangesAt(row, i)
			if err != nil && firstErr == nil && (startsWithCIDR(cell(row, i)) || strings.HasSuffix(cell(row, i), ".0")) {
				firstErr = err
				t.columns = []int{i} // If no column is better, this is the fault to name.
			}
			for _, p := range prefixes {
				if v6 := p.Addr().Is6(); !p.IsSingleIP() && !slices.Contains(found[v6], i) {
					found[v6] = append(found[v6], i)
				}
			}
		}
		if rows++; rows > 2*settings.MaxEntries {
			return errEnough
		}
		return nil
	})
	if err != nil {
		return err
	}
	var columns []int
	for _, v6 := range []bool{false, true} {
		candidates := slices.DeleteFunc(found[v6], func(i int) bool { return otherRanges.MatchString(cell(t.header, i)) })
		if named := slices.Index(t.header, "prefix"); slices.Contains(candidates, named) {
			candidates = []int{named}
		}
		if len(candidates) > 1 {
			return fmt.Errorf("the columns %s and %s both hold ranges, so it is ambiguous which counts; name that one prefix, or give each a file of its own",
				t.name(candidates[0]), t.name(candidates[1]))
		}
		columns = append(columns, candidates...)
	}
	if len(columns) > 0 {
		t.columns = slices.Compact(columns)
	} else if firstErr == nil {
		return errors.New("no column holds ranges like 10.20.0.0/16; give one range to a line, CSV with a column named prefix, or your tool's JSON (for gcloud, --format=json)")
	}
	return nil
}

func (t *table) name(column int) string {
	if name := cell(t.header, column); name != "" {
		return text.Quote(name)
	}
	return fmt.Sprint(column + 1)
}

// label returns the best of a row's named labels, or else its first words.
func (t *table) label(row []string) string {
	isWords := func(column int) bool {
		c := cell(row, column)
		return column != t.status && !slices.Contains(t.columns, column) && strings.ContainsFunc(c, unicode.IsLetter) && !startsWithAddress(c)
	}
	if i := slices.IndexFunc(t.labels, isWords); i >= 0 {
		return row[t.labels[i]]
	}
	for i := range row {
		if t.labels == nil && isWords(i) {
			return row[i]
		}
	}
	return ""
}
