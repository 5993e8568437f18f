package rangefile

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"safe-ipam/internal/text"
)

// readText reads a list in which each line starts with a range. The rest of the line is its label.
func readText(l *list, lines *lines) error {
	for {
		line, err := lines.next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = readLine(l, entryOf(line))
		}
		if err != nil {
			return onLine(lines.number, err)
		}
	}
}

// entryOf returns a line without the spaces and quotes before it, or nothing if the line is a comment.
func entryOf(line string) string {
	line = strings.TrimLeft(strings.TrimSpace(line), "\"'\ufeff")
	if strings.HasPrefix(line, "#") && !isRow(line) {
		return ""
	}
	return line
}

var markedCell = regexp.MustCompile(`^#[^\s,;]+[,;\t]`)

// isRow reports whether a line that starts with # has cells and an address, as after a spreadsheet's #N/A.
func isRow(line string) bool {
	return markedCell.MatchString(line) && !isComment(line) && len(scan(line)) > 0
}

func readLine(l *list, line string) error {
	if line == "" {
		return nil
	}
	entry, comment := cutComment(line)
	r := row{mentions: scan(entry)}
	if len(r.mentions) == 0 || r.mentions[0].before != "" {
		return fmt.Errorf("%s does not start with a range; write it like 10.20.0.0/16, and a comment with #", text.Quote(line))
	}
	r.label = func(m mention) string { return m.after + " " + comment }
	r.leaveOut(scan(comment), "in a comment")
	return r.addTo(l)
}

// commentMark does not match the # of "Hall #2".
var commentMark = regexp.MustCompile(`#(\s|\d+\.\d)`)

func cutComment(line string) (entry, comment string) {
	if !strings.Contains(line, "#") {
		return line, ""
	}
	mark := commentMark.FindStringIndex(line)
	if mark == nil {
		return line, ""
	}
	return line[:mark[0]], line[mark[0]+1:]
}
