package terminal

import (
	"strings"
	"testing"

	pretty "github.com/jedib0t/go-pretty/v6/text"

	"safe-ipam/test/lab"
)

func printed(columns int, use func(Printer)) string {
	var out strings.Builder
	use(Printer{Writer: &out, columns: columns})
	return out.String()
}

func TestTextIsWrappedOnlyOnATerminal(t *testing.T) {
	paragraph := func(p Printer) { p.Text("- ", "one two three-four 网络网络网络\x1b") }
	lab.Equal(t, "in a pipe", printed(0, paragraph), "- one two three-four 网络网络网络\\x1b\n")
	lab.Equal(t, "on a terminal", printed(12, paragraph), "- one two\n  three-four\n  网络网络网\n  络\\x1b\n")
}

func TestACommandIsNeverBroken(t *testing.T) {
	const line = "safe-ipam move --renumber shop  # it lists the places"
	command := func(p Printer) { p.Command(line) }
	lab.Equal(t, "in a pipe", printed(0, command), "    "+line+"\n")
	lab.Equal(t, "on a terminal", printed(20, command), "    safe-ipam move --renumber shop\n    # it lists the\n    # places\n")
}

func TestATableFitsAndLosesNothing(t *testing.T) {
	table := func(p Printer) {
		p.Table("", []Column{{Title: "NAME", YieldsTo: 12}, {Title: "SUBNET"}}, [][]Span{
			{{Text: "a_very_long_networks_name"}, {Text: "fd00:1111:2222::/64"}},
		})
	}
	lab.Equal(t, "in a pipe", printed(0, table), "NAME                       SUBNET\na_very_long_networks_name  fd00:1111:2222::/64\n")
	lab.Equal(t, "the name yields", printed(35, table), "NAME            SUBNET\na_very_long_ne  fd00:1111:2222::/64\ntworks_name\n")
	for line := range strings.Lines(printed(24, table)) {
		lab.Equal(t, line+" fits", len(line)-1 <= 24, true)
	}
}

func TestAColourEndsWithItsText(t *testing.T) {
	pretty.EnableColors() // The tests may run under NO_COLOR.
	var out strings.Builder
	Printer{Writer: &out, columns: 14, colours: true}.Item(Caution.Span("warning:"), "one two three")
	lab.Equal(t, "the item", out.String(), "\x1b[33mwarning:\x1b[0m one\n  two three\n")
}
