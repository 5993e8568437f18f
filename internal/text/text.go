// Package text shapes words for messages, logs and terminals.
package text

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/muesli/reflow/wordwrap"
	"github.com/muesli/reflow/wrap"
)

// Plain escapes whatever in s could break a line or drive a terminal. Letters
// of every script stay as they are.
func Plain(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, n := utf8.DecodeRuneInString(s)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(s[:n])
		} else {
			b.WriteString(strings.Trim(strconv.Quote(s[:n]), `"`))
		}
		s = s[n:]
	}
	return b.String()
}

// Quote quotes a user's value for a message, and cuts a long one short.
func Quote(s string) string {
	const limit = 80
	if utf8.RuneCountInString(s) > limit {
		return fmt.Sprintf("%.*q...", limit, s)
	}
	return strconv.Quote(s)
}

// ShellWord quotes a name for a command that someone will paste.
func ShellWord(s string) string {
	if regexp.MustCompile(`^[\w/][\w.:/@-]*$`).MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// Count returns "1 block" or "2 blocks".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// List returns items with commas between.
func List[T fmt.Stringer](items []T) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = item.String()
	}
	return strings.Join(words, ", ")
}

// Wrap breaks s into lines of at most the given number of columns, at spaces
// where it can. It returns at least one line.
func Wrap(s string, columns int) []string {
	words := wordwrap.NewWriter(columns)
	words.Breakpoints = nil // Not at hyphens, which names and flags have.
	_, _ = words.Write([]byte(s))
	_ = words.Close()
	return strings.Split(wrap.String(words.String(), columns), "\n")
}
