// Package text shapes words for messages, logs and terminals.
package text

import (
	"fmt"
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
