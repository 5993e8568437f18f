package lab

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
)

// A FakeEngine answers the Engine API from fixed records, for tests that need no
// daemon or would need a hundred. Each record is JSON, as dockerd gives it.
type FakeEngine struct {
	Networks, Containers, Plugins []string
	// Refusal gives the error for a network create that names an IPAM driver.
	Refusal func(driver string) string
}

// Start serves until the end, and returns a value for DOCKER_HOST.
func (e FakeEngine) Start(t T) string {
	t.Helper()
	return "unix://" + ServeSocket(t, e)
}

// ServeSocket serves a Unix socket until the end, and returns its path.
func ServeSocket(t T, handler http.Handler) string {
	t.Helper()
	path := filepath.Join(TempDir(t), "fake.sock")
	l, err := net.Listen("unix", path)
	Must(t, err)
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { _ = server.Close() })
	return path
}

func (e FakeEngine) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	list := func(records []string) string { return "[" + strings.Join(records, ",") + "]" }
	answers := map[string]string{
		"/_ping":           "OK",
		"/info":            "{}",
		"/networks":        list(e.Networks),
		"/containers/json": list(e.Containers),
		"/plugins":         list(e.Plugins),
	}
	for _, record := range e.Networks {
		var n struct{ ID string }
		_ = json.Unmarshal([]byte(record), &n)
		answers["/networks/"+n.ID] = record
	}
	for _, record := range e.Containers {
		var c struct{ ID string }
		_ = json.Unmarshal([]byte(record), &c)
		answers["/containers/"+c.ID+"/json"] = "{}"
	}
	w.Header().Set("Api-Version", "1.44")
	w.Header().Set("Content-Type", "application/json")
	if answer, ok := answers[regexp.MustCompile(`^/v[\d.]+`).ReplaceAllString(r.URL.Path, "")]; ok {
		_, _ = io.WriteString(w, answer)
		return
	}
	var create struct{ IPAM struct{ Driver string } }
	var refusal string
	if json.NewDecoder(r.Body).Decode(&create) == nil && e.Refusal != nil {
		refusal = e.Refusal(create.IPAM.Driver)
	}
	w.WriteHeader(http.StatusInternalServerError)
	_, _ = fmt.Fprintf(w, `{"message": %q}`, cmp.Or(refusal, "the fake engine makes nothing"))
}
