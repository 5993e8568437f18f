// Package rangefile reads a list of a site's ranges, in the forms in which people and their tools save one.
//
// Such a list is trusted to be complete, so every address in it is accounted for. It counts, or a rule of
// docs/fleets.md leaves it out, or the file is refused with the line and the cause. For that reason no column
// is picked as the one with the ranges: scan finds all that looks like an address, and a row must explain each.
//
// A file is read as a stream. Memory follows the number of its ranges, and not its size.
package rangefile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"safe-ipam/internal/settings"
)

const (
	// sampleSize is how much of a file's start tells its format.
	sampleSize = 64 << 10
	// maxLine bounds a line of text, and a row of a table.
	maxLine = 256 << 10
)

// A Format is one of the ways to write a list.
type Format int

// The formats.
const (
	// Text has a range at the start of each line.
	Text Format = iota
	// Table is CSV.
	Table
	// JSON is what NetBox or a cloud's command line prints.
	JSON
)

// Read returns the ranges of a file in UTF-8, of which there may be as many as room.
func Read(path string, content io.Reader, room int) (settings.RangeFile, Format, error) {
	buffered := bufio.NewReaderSize(content, sampleSize)
	start, _ := buffered.Peek(sampleSize) // The reading below meets the same error.
	sample := strings.ReplaceAll(string(start), "\r", "\n")
	format := formatOf(path, sample)

	l := newList(room)
	var err error
	switch format {
	case Text:
		err = readText(l, newLines(buffered))
	case Table:
		err = readTable(l, newLines(buffered), separatorOf(sample))
	case JSON:
		err = readJSON(l, buffered)
	}
	if err != nil {
		return settings.RangeFile{}, format, fmt.Errorf("%s: %w", path, err)
	}
	file, err := l.file(path)
	return file, format, err
}

func formatOf(path, sample string) Format {
	sample = strings.TrimSpace(sample)
	if strings.HasPrefix(sample, "{") || strings.HasPrefix(sample, "[") || strings.HasSuffix(path, ".json") {
		return JSON
	}
	for line := range strings.Lines(sample) {
		line = entryOf(line)
		if line == "" {
			continue
		}
		if startsWithAddress(line) {
			return Text
		}
		return Table
	}
	return Text
}

// lines reads the lines of a file, whichever system has ended them.
type lines struct {
	scanner *bufio.Scanner
	// number counts up to the last line that next returned.
	number int
}

func newLines(content io.Reader) *lines {
	scanner := bufio.NewScanner(content)
	scanner.Buffer(make([]byte, sampleSize), maxLine)
	scanner.Split(splitLine)
	return &lines{scanner: scanner}
}

// splitLine is bufio.ScanLines, but a carriage return alone ends a line too, as in Excel's "CSV (Macintosh)".
func splitLine(data []byte, atEOF bool) (advance int, line []byte, _ error) {
	i := bytes.IndexAny(data, "\r\n")
	if i >= 0 && i+1 < len(data) && data[i] == '\r' && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, atEOF)
}

var errLongLine = fmt.Errorf("it is longer than the limit of %d KiB; write one range to a line, and close each quote", maxLine>>10)

// next returns io.EOF after the last line.
func (l *lines) next() (string, error) {
	l.number++
	found := l.scanner.Scan()
	switch err := l.scanner.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return "", errLongLine
	case err != nil:
		return "", err
	case !found:
		return "", io.EOF
	}
	return l.scanner.Text(), nil
}

func onLine(number int, err error) error {
	return fmt.Errorf("line %d: %w", number, err)
}
