package rangefile

import (
	"regexp"
	"slices"
	"strings"

	"safe-ipam/internal/text"
)

// A header holds what the names of a table's columns say. They are English, so they never decide
// that a range counts: in a table of another language, or with no header, all columns do.
type header struct {
	columns []column
	// filled counts the columns that have a name.
	filled int
	// labels are the columns that may have a label, the best first.
	labels []int
}

type column struct {
	name string // in lower case
	// leftOut is the reason why its addresses do not count, if they do not.
	leftOut string
	// lengths says that it may hold the lengths of the addresses beside it.
	lengths bool
	status  bool
}

var (
	// aboutOthers matches the whole name of a column whose addresses are not the addresses of its row's network.
	aboutOthers = regexp.MustCompile(`^(` + strings.Join([]string{
		`(parent|master)([ _-]?(subnet|prefix|network|range|block|cidr))?|supernet`,
		`((default|ipv[46])[ _-]?)?(gateway|gw|router|next[ _-]?hop|dns|name ?server)s?([ _-]?(ip|address|servers?|\d))?`,
		`(static[ _-]?)?routes?`,
		`(description|comment|note|remark)s?`,
	}, "|") + `)\W*$`)
	aboutLengths = regexp.MustCompile(`mask|length|bits|^(cidr|prefix)\W*$`)
	labelWords   = []string{"label", "descr", "name", "site", "scope", "location", "office", "role", "comment", "note", "vlan", "tenant"}
)

func newHeader(cells []string) header {
	h := header{filled: countFilled(cells)}
	for _, cell := range cells {
		name := strings.ToLower(cell)
		c := column{name: name, lengths: aboutLengths.MatchString(name), status: strings.Contains(name, "status")}
		if aboutOthers.MatchString(name) {
			c.leftOut = "in the column " + text.Quote(cell)
		}
		h.columns = append(h.columns, c)
	}
	for _, word := range labelWords {
		for i, c := range h.columns {
			if strings.Contains(c.name, word) && c.name != "scope type" && c.name != "scope_type" {
				h.labels = append(h.labels, i)
			}
		}
	}
	return h
}

func countFilled(cells []string) (filled int) {
	for _, cell := range cells {
		if cell != "" {
			filled++
		}
	}
	return filled
}

func (h header) column(i int) column {
	if i >= len(h.columns) {
		return column{}
	}
	return h.columns[i]
}

// roleOf reads how NetBox marks a container: by its status, or as an aggregate.
func (h header) roleOf(cells []string) role {
	for i, cell := range cells {
		if c := h.column(i); c.name == "aggregate" || c.status && strings.EqualFold(cell, "container") {
			return container
		}
	}
	return unstated
}

// labelOf returns the best of a row's named labels, or else its first words.
func (h header) labelOf(cells []string) string {
	isLabel := func(i int) bool {
		return i < len(cells) && !h.column(i).status && countLetters(cells[i]) > 0 && !startsWithAddress(cells[i])
	}
	if best := slices.IndexFunc(h.labels, isLabel); best >= 0 {
		return cells[h.labels[best]]
	}
	for i, cell := range cells {
		if h.labels == nil && isLabel(i) {
			return cell
		}
	}
	return ""
}
