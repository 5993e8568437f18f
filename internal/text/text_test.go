package text

import (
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
