// Package text shapes words for messages, logs and terminals.
package text

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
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

// And returns "a", "a and b" or "a, b and c".
func And(words []string) string {
	last := len(words) - 1
	if last < 1 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:last], ", ") + " and " + words[last]
}

// Some is And for a list that may be long. It counts the words that it leaves out.
func Some(words []string) string {
	const most = 8
	if len(words) > most {
		words = append(slices.Clip(words[:most-1]), fmt.Sprintf("%d more", len(words)-most+1))
	}
	return And(words)
}

// CutComment takes the comment off a line of advice. It follows two spaces, or is the whole line.
func CutComment(line string) (command, comment string) {
	if comment, found := strings.CutPrefix(line, "# "); found {
		return "", comment
	}
	command, comment, _ = strings.Cut(line, "  # ")
	return command, comment
}
