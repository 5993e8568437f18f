// Package text shapes words for messages, logs and terminals.
package text

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/width"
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

// Count returns "1 block" or "2 blocks".
func Count[N int | uint64](n N, noun string) string {
	switch {
	case n == 1:
	case strings.HasSuffix(noun, "s"):
		noun += "es"
	default:
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Wrap breaks s into lines of at most the given number of columns, at spaces
// where it can. It returns at least one line.
func Wrap(s string, columns int) []string {
	var lines []string
	start, space, used := 0, -1, 0
	for i, r := range s {
		if r == ' ' {
			space = i
		}
		for used+cells(string(r)) > columns && i > start {
			end, next := i, i
			if space > start {
				end, next = space, space+1
			}
			lines, start, used = append(lines, s[start:end]), next, cells(s[min(next, i):i])
		}
		if i >= start {
			used += cells(string(r))
		}
	}
	return append(lines, s[start:])
}

// cells returns the columns that s takes in a terminal.
func cells(s string) (n int) {
	for _, r := range s {
		if kind := width.LookupRune(r).Kind(); kind == width.EastAsianWide || kind == width.EastAsianFullwidth {
			n++
		}
		n++
	}
	return n
}
