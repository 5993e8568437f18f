package docker

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// Neither kind of dockerd can run in the lab, so a server says what they would.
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

func TestOddAnswersOfEngines(t *testing.T) {
	var n Network // Docker 20.10
	err := json.Unmarshal([]byte(
		`{"IPAM": {"Config": [{"Subnet": "fd09::/64", "Gateway": "fd09::1/64"}, {"Subnet": "::ffff:10.9.0.5/120", "Gateway": "<nil>"}]}}`),
		&n)
	if got := fmt.Sprint(n.IPAM.Config[0].Gateway, n.IPAM.Config[1].Gateway, n.Prefixes(),
		err); got != "fd09::1 invalid IP [10.9.0.0/24] <nil>" {
		t.Errorf("got %s", got)
	}
	for _, base := range []string{"invalid Prefix", ""} { // Docker 27 to 29, after a reload
		var info Info
		if err := json.Unmarshal(fmt.Appendf(nil, `{"DefaultAddressPools": [{"Base": %q, "Size": 24}]}`, base), &info); err != nil ||
			info.Pools() != nil {
			t.Errorf("%q: got %v, %v", base, info.Pools(), err)
		}
	}
}
