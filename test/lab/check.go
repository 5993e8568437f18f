package lab

import (
	"encoding/json"
	"strings"
)

// Equal fails unless got is want.
func Equal[V comparable](t T, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// Contains fails unless text holds every part.
func Contains(t T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// Omits fails if text holds any of the parts, which are the test's own data. For a program's words, see NeverSays.
func Omits(t T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is not wanted in:\n%s", part, text)
		}
	}
}

// Expect fails unless the command exited with status and printed every part.
// Where lines were wrapped does not matter.
func (r Result) Expect(t T, status int, parts ...string) Result {
	t.Helper()
	if r.Status != status {
		t.Fatalf("exit status %d, want %d:\n%s", r.Status, status, r)
	}
	Contains(t, strings.Join(strings.Fields(r.String()), " "), parts...)
	return r
}

// JSON decodes a command's standard output.
func JSON[V any](t T, r Result) (v V) {
	t.Helper()
	if err := json.Unmarshal([]byte(r.Stdout), &v); err != nil {
		t.Fatalf("%v in:\n%s", err, r)
	}
	return v
}
