package rangefile

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
)

var quoted = regexp.MustCompile(`"[^"]*"`)

// separatorOf returns the separator that the most lines have.
// In a tie a comma is the last choice, since words have commas too.
func separatorOf(sample string) string {
	sample = quoted.ReplaceAllString(sample, "")
	best, most := ",", 0
	for _, separator := range []string{"\t", ";", "|", ","} {
		count := 0
		for line := range strings.Lines(sample) {
			if strings.Contains(line, separator) && !isComment(line) {
				count++
			}
		}
		if count > most {
			best, most = separator, count
		}
	}
	return best
}

// isComment is false of a row that starts with a spreadsheet's #N/A, or with a cell such as #12.
func isComment(line string) bool {
	rest, marked := strings.CutPrefix(strings.TrimLeft(line, " "), "#")
	return marked && (strings.HasPrefix(rest, " ") || strings.HasPrefix(rest, "#") || startsWithAddress(rest))
}

// records reads the rows of CSV. A csv.Reader by itself takes every # for a comment or none, and holds a row of any length.
type records struct {
	lines     *lines
	separator string
	buffer    *bufio.Reader // is reused for each row with quotes
	// line is where the last row starts.
	line int
}

// next returns the cells of a row, without the spaces around them and the empty ones at its end.
// After the last it returns io.EOF.
func (r *records) next() ([]string, error) {
	record, err := r.nextRecord()
	if err != nil {
		return nil, err
	}
	cells, err := r.split(record)
	if err != nil {
		return nil, err
	}
	end := 0
	for i := range cells {
		cells[i] = strings.TrimSpace(cells[i])
		if cells[i] != "" {
			end = i + 1
		}
	}
	return cells[:end], nil
}

// nextRecord returns the next line that is no comment, and with it the lines up to the end of a quoted cell.
func (r *records) nextRecord() (string, error) {
	line, err := r.lines.next()
	for err == nil && isComment(line) {
		line, err = r.lines.next()
	}
	r.line = r.lines.number
	quotes := strings.Count(line, `"`)
	if quotes%2 == 0 {
		return line, err
	}
	record := []byte(line)
	for quotes%2 == 1 {
		line, err = r.lines.next()
		if errors.Is(err, io.EOF) {
			break // The parser of CSV names the fault.
		}
		if err != nil {
			return "", err
		}
		record = append(append(record, '\n'), line...)
		if len(record) > maxLine {
			return "", errLongLine
		}
		quotes += strings.Count(line, `"`)
	}
	return string(record), nil
}

func (r *records) split(record string) ([]string, error) {
	if !strings.Contains(record, `"`) {
		return strings.Split(strings.TrimRight(record, r.separator), r.separator), nil
	}
	r.buffer.Reset(strings.NewReader(record))
	parser := csv.NewReader(r.buffer)
	parser.Comma = rune(r.separator[0])
	parser.TrimLeadingSpace = r.separator != "\t"
	cells, err := parser.Read()
	if err != nil {
		return nil, fmt.Errorf("%w; export it again", errors.Unwrap(err))
	}
	return cells, nil
}
