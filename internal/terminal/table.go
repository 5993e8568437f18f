package terminal

import (
	"slices"
	"strings"

	"github.com/jedib0t/go-pretty/v6/table"
	pretty "github.com/jedib0t/go-pretty/v6/text"
)

// A Column describes one of a table's.
type Column struct {
	// Title is empty in a table that has no header.
	Title string
	// YieldsTo is the width down to which its cells are wrapped before the cells of a column that has none.
	YieldsTo int
}

// gap stands between two columns.
const gap = "  "

// Table prints rows that have a cell for each column. It cuts nothing off: a cell that does not fit takes several lines.
func (p Printer) Table(indent string, columns []Column, rows [][]Span) {
	if columns[0].Title != "" {
		var header []Span
		for _, column := range columns {
			header = append(header, Strong.Span(column.Title))
		}
		rows = slices.Insert(rows, 0, header)
	}

	t := table.NewWriter()
	t.SetStyle(table.Style{Box: table.BoxStyle{PaddingRight: gap}})
	widths := make([]int, len(columns))
	for _, row := range rows {
		var cells table.Row
		for i, cell := range row {
			rendered := p.render(cell)
			widths[i] = max(widths[i], pretty.StringWidthWithoutEscSequences(rendered))
			cells = append(cells, rendered)
		}
		t.AppendRow(cells)
	}
	if p.columns > 0 {
		var configs []table.ColumnConfig
		for i, width := range fit(widths, columns, p.columns-len(indent)-len(gap)*(len(columns)-1)) {
			configs = append(configs, table.ColumnConfig{Number: i + 1, WidthMax: width, WidthMaxEnforcer: pretty.WrapSoft})
		}
		t.SetColumnConfigs(configs)
	}

	var lines strings.Builder
	for line := range strings.SplitSeq(t.Render(), "\n") {
		lines.WriteString(indent + strings.TrimRight(line, " ") + "\n")
	}
	_, _ = p.Write([]byte(lines.String()))
}

// fit narrows the column that has the most to yield, or else the widest, again and again until all fit in the room.
func fit(widths []int, columns []Column, room int) []int {
	for _, width := range widths {
		room -= width
	}
	for ; room < 0; room++ {
		narrowed := slices.Index(widths, slices.Max(widths))
		most := 0
		for i, column := range columns {
			if spare := widths[i] - column.YieldsTo; column.YieldsTo > 0 && spare > most {
				narrowed, most = i, spare
			}
		}
		widths[narrowed]--
	}
	return widths
}
