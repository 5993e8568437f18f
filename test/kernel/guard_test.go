package kernel_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/docker/go-plugins-helpers/authorization"

	"safe-ipam/ipam"
	"safe-ipam/test/lab"
)

// guardOn starts an agent with no dockerd, and returns a way to call its guard as dockerd would.
func guardOn(t *testing.T, h *lab.Host, args ...string) (*lab.Process, func(call string, body []byte) authorization.Response) {
	agent := h.Start(h.SafeIPAM(append([]string{"agent"}, args...)...))
	agent.AwaitLog("waiting for Docker")
	engine := http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", h.Path("/run/docker/plugins/safe-ipam-agent.sock"))
	}}}
	t.Cleanup(engine.CloseIdleConnections)
	return agent, func(call string, body []byte) (answer authorization.Response) {
		resp, err := engine.Post("http://plugin/"+call, "application/json", bytes.NewReader(body))
		lab.Must(t, err)
		defer func() { _ = resp.Body.Close() }()
		lab.Equal(t, "status", resp.StatusCode, http.StatusOK)
		lab.Must(t, json.NewDecoder(resp.Body).Decode(&answer))
		return answer
	}
}

func engineCall(method, uri, body string) []byte {
	b, _ := json.Marshal(authorization.Request{
		RequestMethod:      method,
		RequestURI:         uri,
		RequestBody:        []byte(body),
		ResponseStatusCode: http.StatusCreated,
		ResponseBody:       []byte(`{"Id": "f00d"}`),
	})
	return b
}

const harmfulPin = `{"Name": "bad", "Labels": {"token": "hunter2"}, "IPAM": {"Config": [{"Subnet": "192.168.0.0/16"}]}}`

func TestGuardLeavesOtherCallsAlone(t *testing.T) {
	h := lanHost(t)
	var asked atomic.Int32
	driver := lab.ServeSocket(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasSuffix(r.URL.Path, "Activity") {
			asked.Add(1)
		}
		http.NotFound(w, r) // as a driver from before the guard does
	}))
	agent, call := guardOn(t, h, "--socket", driver)
	for _, body := range [][]byte{
		nil, []byte("null"), []byte(`{"RequestUri": 7}`), []byte(`{"RequestPeerCertificates": ["aHVudGVyMg=="]}`),
		engineCall("POST", "/containers/create", `{"Env": ["`+strings.Repeat("hunter2", 500_000)+`"]}`),
		engineCall("GET", "/networks/create", harmfulPin),
		engineCall("POST", "/containers/create?name=/networks/create", harmfulPin),
		engineCall("POST", "/volumes/networks/create", harmfulPin),
		engineCall("POST", "/networks/create", `{"Name": hunter2}`),
		engineCall("POST", "/networks/create", `{"Driver": "macvlan", `+harmfulPin[1:]),
		engineCall("POST", "/networks/create", strings.Replace(harmfulPin, `"Config"`, `"Driver": "safe-ipam:v1", "Config"`, 1)),
		engineCall("POST", "/plugins/safe-ipam-agent:v1/disable", ""), // That is not this process.
	} {
		for _, phase := range []string{authorization.AuthZApiRequest, authorization.AuthZApiResponse} {
			lab.Equal(t, "answer to "+string(body[:min(len(body), 100)]), call(phase, body), authorization.Response{Allow: true})
		}
	}
	lab.Equal(t, "questions to the driver", asked.Load(), 0)

	lab.Contains(t, call(authorization.AuthZApiRequest, engineCall("POST", "/networks/create", harmfulPin)).
		Msg, "default gateway 192.168.1.1")
	lab.Equal(t, "questions to the driver", asked.Load(), 1)
	lab.Omits(t, agent.Log(), "hunter2", "panic")
}

func TestGuardAllowsWhatItCannotJudge(t *testing.T) {
	h := lanHost(t)
	h.Run("mkdir", "-p", "/run/systemd/resolve")
	agent, call := guardOn(t, h, "--metrics", "127.0.0.1:9477")
	h.Run("mkfifo", "/run/systemd/resolve/resolv.conf") // Every snapshot of the host now hangs.
	for _, phase := range []string{authorization.AuthZApiRequest, authorization.AuthZApiResponse} {
		lab.Equal(t, "answer", call(phase, engineCall("POST", "/networks/create", harmfulPin)), authorization.Response{Allow: true})
	}
	lab.Contains(t, agent.Log(), "a network was made unjudged", "network=bad")
	lab.Contains(t, h.Run("busybox", "wget", "-qO-", "http://127.0.0.1:9477/metrics"), "safe_ipam_guard_unjudged_total 1")
}

func TestSteeringRoutesGoWithoutTheEnginesWord(t *testing.T) {
	h := lanHost(t)
	h.IP("route add 172.20.0.0/16 via " + lab.RouterAddr)
	agent, call := guardOn(t, h)
	steer := func() {
		call(authorization.AuthZApiRequest, engineCall("POST", "/networks/create", `{"Name": "app"}`))
		lab.Contains(t, h.Steering(), "172.20.0.0/16")
	}
	steer()
	lab.Await(t, "a create that never ends to lapse", func() bool { return h.Steering() == "" })
	steer()
	agent.Stop(syscall.SIGTERM)
	lab.Equal(t, "routes after a stop", h.Steering(), "")
}

func TestGuardJudgesPinsAsTheDriverDoes(t *testing.T) {
	t.Parallel()
	for name, c := range lab.HostCases(t) {
		if !c.Pinned() {
			continue
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := c.Host(t)
			p := h.Serve(c.Env()...)
			_, call := guardOn(t, h)
			verdicts, err := p.Check([]ipam.Pin{{Subnet: c.Subnet, Options: c.Options}})
			lab.Must(t, err)
			body := fmt.Sprintf(`{"Name": "app", "Driver": %q, "Labels": {"safe-ipam.allow-overlap": %q}, "EnableIPv6": true, "Options": {"com.docker.network.enable_ipv4": "%v"}, "IPAM": {"Config": [{"Subnet": %q}]}}`,
				c.Options["network-driver"], c.Options["allow-overlap"], !strings.Contains(c.Subnet, ":"), c.Subnet)
			answer := call(authorization.AuthZApiRequest, engineCall(http.MethodPost, "/networks/create", body))
			// A bad setting or option stops the driver's networks alone.
			if v := verdicts[0]; v.Code == "" || c.Options["network-driver"] != "" {
				lab.Equal(t, "the refusal", answer.Msg, "")
			} else {
				lab.Contains(t, answer.Msg, fmt.Sprint("network app: subnet ", v.Subnet, " ", v.Cause))
			}
		})
	}
}
