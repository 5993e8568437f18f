package rangefile

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"

	"safe-ipam/internal/text"
)

// A table is CSV that is being read into a list.
type table struct {
	list   *list
	header header
	// rangeColumns holds each column in which a cell has started with a range.
	rangeColumns map[int]bool
	// numbers holds the first cell of each column that is mostly digits, and no address. In one of rangeColumns
	// that is a range which a spreadsheet has taken for a number or a date.
	numbers map[int]numberCell
}

type numberCell struct {
	text string
	line int
}

func readTable(l *list, lines *lines, separator string) error {
	t := &table{list: l, rangeColumns: map[int]bool{}, numbers: map[int]numberCell{}}
	rows := &records{lines: lines, separator: separator, buffer: bufio.NewReader(nil)}
	for {
		cells, err := rows.next()
		if errors.Is(err, io.EOF) {
			return t.checkColumns()
		}
		if err == nil {
			err = t.readRow(cells, rows.line)
		}
		if err != nil {
			return onLine(rows.line, err)
		}
	}
}

func (t *table) readRow(cells []string, line int) error {
	h := t.header
	if len(cells) > len(h.columns) {
		h = header{} // A separator in some cell has shifted the others from under their names.
	}
	r := row{role: h.roleOf(cells)}
	for i, cell := range cells {
		mentions := mentionsIn(cells, i, h.column(i))
		if reason := h.column(i).leftOut; reason != "" {
			r.leaveOut(mentions, reason)
			continue
		}
		r.mentions = append(r.mentions, mentions...)
		if _, seen := t.numbers[i]; !seen && len(mentions) == 0 && isMostlyDigits(cell) {
			t.numbers[i] = numberCell{fmt.Sprintf("%.*s", maxLabel, cell), line}
		}
	}
	r.applyMasks()
	if len(r.mentions) == 0 {
		return t.readRowWithoutRange(cells, r.leftOut)
	}

	r.preferPrefixColumn(h)
	for _, m := range r.mentions {
		if m.isRange() && m.before == "" {
			t.rangeColumns[m.column] = true
		}
	}
	label := h.labelOf(cells)
	r.label = func(m mention) string { return cmp.Or(label, m.after) }
	return r.addTo(t.list)
}

// mentionsIn returns the mentions of one of a row's cells.
func mentionsIn(cells []string, i int, c column) []mention {
	mentions := scan(cells[i])
	length, hasSlash := strings.CutPrefix(cells[i], "/")
	if len(mentions) == 0 && length != "" && (c.lengths || hasSlash && countLetters(length) == 0) {
		mentions = []mention{{kind: mask, text: strings.TrimSpace(length)}}
	}
	for j := range mentions {
		mentions[j].column = i
	}
	if len(mentions) > 0 && i+1 < len(cells) {
		mentions[len(mentions)-1].nextCell = cells[i+1]
	}
	return mentions
}

// readRowWithoutRange reads a title, a header, or an entry that has no network.
func (t *table) readRowWithoutRange(cells []string, leftOut []omission) error {
	for _, o := range leftOut {
		if o.kind != single || o.fault != nil {
			return fmt.Errorf("its only range, %s, is %s, which does not count; move it, rename the column, or start the line with \"# \"",
				text.Quote(o.text), o.reason)
		}
		t.list.leaveOut(o.text, o.reason)
	}
	// The header is the fullest row above the first range. A title has fewer cells.
	if len(t.rangeColumns) == 0 && countFilled(cells) > t.header.filled {
		t.header = newHeader(cells)
		clear(t.numbers)
	}
	return nil
}

// preferPrefixColumn leaves out the other columns if that named prefix has a range of the same address family.
func (r *row) preferPrefixColumn(h header) {
	isPreferred := func(m mention) bool { return h.column(m.column).name == "prefix" }
	hasFamily := map[bool]bool{}
	for _, m := range r.mentions {
		if isPreferred(m) && m.isRange() {
			hasFamily[m.isIPv6()] = true
		}
	}
	r.mentions = slices.DeleteFunc(r.mentions, func(m mention) bool {
		isLeftOut := !isPreferred(m) && hasFamily[m.isIPv6()]
		if isLeftOut {
			r.leaveOut([]mention{m}, "beside the column named prefix")
		}
		return isLeftOut
	})
}

// checkColumns says what is wrong with the table as a whole.
func (t *table) checkColumns() error {
	if len(t.rangeColumns) == 0 {
		return errors.New("no column holds ranges like 10.20.0.0/16; " +
			"give one range to a line, CSV with a column named prefix, or your tool's JSON (for gcloud, --format=json)")
	}
	var first numberCell
	for column, cell := range t.numbers {
		if t.rangeColumns[column] && (first.line == 0 || cell.line < first.line) {
			first = cell
		}
	}
	if first.line > 0 {
		return onLine(first.line,
			fmt.Errorf("%s is in a column of ranges, and is none; write it like 10.20.0.0/16", text.Quote(first.text)))
	}
	return nil
}

func isMostlyDigits(cell string) bool {
	const fewest = 3 // as in 10/8
	digits := countRunes(cell, unicode.IsDigit)
	return digits >= fewest && digits > countLetters(cell)
}

func countLetters(cell string) int { return countRunes(cell, unicode.IsLetter) }

func countRunes(cell string, matches func(rune) bool) (count int) {
	for _, r := range cell {
		if matches(r) {
			count++
		}
	}
	return count
}
