package docker

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// Neither kind of engine can run in the lab, so a server says what they would.
func TestConfinement(t *testing.T) {
	for info, want := range map[string]string{
		`{"OperatingSystem":"Docker Desktop"}`:                                 "Docker Desktop",
		`{"SecurityOptions":["name=seccomp,profile=builtin","name=rootless"]}`: "rootless Docker",
		`{"OperatingSystem":"Debian","SecurityOptions":["name=cgroupns"]}`:     "",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Api-Version", "1.44")
			_, _ = fmt.Fprint(w, info)
		}))
		defer server.Close()
		t.Setenv("DOCKER_HOST", strings.Replace(server.URL, "http", "tcp", 1))
		e, err := Connect(t.Context(), NewTarget())
		if err != nil {
			t.Fatal(err)
		}
		if got, err := e.Info(t.Context()); got.Confinement() != want || err != nil {
			t.Errorf("%s: got %q, %v", info, got.Confinement(), err)
		}
		e.Close()
	}
}
