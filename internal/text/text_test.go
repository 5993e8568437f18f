package text

import (
	"strings"
	"testing"
)

func TestPlain(t *testing.T) {
	for in, want := range map[string]string{
		`say "hi" \o/`:        `say "hi" \o/`,
		"сеть 网络":             "сеть 网络",
		"a\nb\x1b[2J\r":       `a\nb\x1b[2J\r`,
		"\u202egpj\u009b\xff": `\u202egpj\u009b\xff`,
	} {
		if got := Plain(in); got != want {
			t.Errorf("Plain(%q) = %q, want %q", in, got, want)
		}
	}
}

func TestWrap(t *testing.T) {
	for in, want := range map[string]string{
		"":               "",
		"one two three":  "one two|three",
		"a abcdefghijkl": "a|abcdefg|hijkl",
		"网络网络网络":         "网络网|络网络",
	} {
		if got := strings.Join(Wrap(in, 7), "|"); got != want {
			t.Errorf("Wrap(%q) = %q, want %q", in, got, want)
		}
	}
}
