// Package terminal prints for a person to read. On a terminal it wraps text to the width, and uses colour
// unless NO_COLOR is set. In a pipe it does neither, so that grep finds whole sentences.
//
// Names and values come from users and from dockerd, so all text is escaped before it is printed.
package terminal

import (
	"fmt"
	"io"
	"os"
	"strings"

	pretty "github.com/jedib0t/go-pretty/v6/text"
	"golang.org/x/term"

	"safe-ipam/internal/text"
)

// A Style says what a piece of text means to the reader.
type Style int

// The styles.
const (
	Plain Style = iota
	Strong
	Faint
	Good
	Caution
	Bad
)

func (s Style) colours() pretty.Colors {
	return [...]pretty.Colors{
		Strong:  {pretty.Bold},
		Faint:   {pretty.Faint},
		Good:    {pretty.FgGreen},
		Caution: {pretty.FgYellow},
		Bad:     {pretty.FgRed, pretty.Bold},
	}[s]
}

// A Span is a piece of text in one style.
type Span struct {
	Text  string
	Style Style
}

// Span returns text in this style.
func (s Style) Span(text string) Span {
	return Span{text, s}
}

// A Printer prints to a terminal or a pipe. Its Write passes bytes through as they are.
type Printer struct {
	io.Writer
	// columns is zero for a pipe.
	columns int
	colours bool
}

// narrowest is the width below which wrapping would only make text harder to read.
const narrowest = 40

// NewPrinter returns the printer that suits a file.
func NewPrinter(f *os.File) Printer {
	columns, _, err := term.GetSize(int(f.Fd()))
	if err != nil {
		return Printer{Writer: f}
	}
	if columns == 0 { // A serial line does not know its size.
		columns = 80
	}
	return Printer{Writer: f, columns: max(columns, narrowest), colours: os.Getenv("NO_COLOR") == ""}
}

func (p Printer) render(spans ...Span) string {
	var line strings.Builder
	for _, span := range spans {
		line.WriteString(p.paint(span.Style, text.Plain(span.Text)))
	}
	return line.String()
}

// paint takes text that has been escaped. It comes after wrapping, which would carry a colour on to the next line.
func (p Printer) paint(style Style, escaped string) string {
	if !p.colours || style == Plain {
		return escaped
	}
	return style.colours().Sprint(escaped)
}

func (p Printer) print(line string) {
	_, _ = fmt.Fprintln(p, strings.TrimRight(line, " "))
}

// Line prints one line, however long it is.
func (p Printer) Line(spans ...Span) {
	p.print(p.render(spans...))
}

// Paragraph prints text after a label. Where a line is full, it goes on below the end of the label.
func (p Printer) Paragraph(label, paragraph Span) {
	lead := p.render(label)
	indent := strings.Repeat(" ", pretty.StringWidthWithoutEscSequences(lead))
	for _, line := range p.wrap(paragraph.Text, len(indent)) {
		p.print(lead + p.paint(paragraph.Style, line))
		lead = indent
	}
}

// Heading prints a paragraph with no label.
func (p Printer) Heading(paragraph Span) {
	p.Paragraph(Span{}, paragraph)
}

// Item prints a paragraph that starts with a few words in a style.
// Its later lines are indented, so that the first stands out in a list.
func (p Printer) Item(start Span, rest string) {
	const indent = "  "
	wrapped := strings.Join(p.wrap(start.Text+" "+rest, len(indent)), "\n"+indent)
	escaped := text.Plain(start.Text)
	p.print(strings.Replace(wrapped, escaped, p.paint(start.Style, escaped), 1))
}

// Text prints a paragraph in the plain style, after a label such as "  - ".
func (p Printer) Text(label, paragraph string) {
	p.Paragraph(Plain.Span(label), Plain.Span(paragraph))
}

// wrap escapes text, and breaks it into lines that leave some columns of the terminal free.
func (p Printer) wrap(paragraph string, reserved int) []string {
	escaped := text.Plain(paragraph)
	if p.columns == 0 {
		return []string{escaped}
	}
	var lines []string
	for line := range strings.SplitSeq(pretty.WrapSoft(escaped, max(p.columns-reserved, 1)), "\n") {
		lines = append(lines, strings.TrimRight(line, " "))
	}
	return lines
}

// Command prints a line of shell, which is never broken, so that it works as pasted.
// A comment at its end gets lines of its own if the terminal is too narrow for both.
func (p Printer) Command(line string) {
	const indent, marker = "    ", "# "
	if p.columns == 0 || pretty.StringWidth(indent+line) <= p.columns {
		p.Line(Plain.Span(indent), Strong.Span(line))
		return
	}
	command, comment := text.CutComment(line)
	if command != "" {
		p.Line(Plain.Span(indent), Strong.Span(command))
	}
	if comment == "" {
		return
	}
	for _, part := range p.wrap(comment, len(indent+marker)) {
		p.print(indent + p.paint(Faint, marker+part))
	}
}
