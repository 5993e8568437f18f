// Package plugin is the IPAM driver. It speaks Docker's protocol on Unix sockets, joins the
// host's snapshot, the allocator and the store, and logs each decision. The same sockets
// carry the calls of the command line and the agent, for which it has the client too.
package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/docker/go-plugins-helpers/sdk"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/text"
)

const (
	maxBody = 1 << 20
	// ioTimeout is how long a client may take to send a body or to read a reply.
	ioTimeout = 30 * time.Second

	requestAddressPath = "/IpamDriver.RequestAddress"
)

// A handler is that of go-plugins-helpers, with routes of our own. Those of its
// ipam package read a body of any size, and answer an empty one with "EOF".
type handler struct {
	sdk.Handler
	driver *Driver
}

// newHandler returns the handler for a managed plugin's tagged name, or for the bare one.
func newHandler(d *Driver, tagged bool) handler {
	h := handler{sdk.NewHandler(`{"Implements": ["IpamDriver"]}`), d}
	handleBare(h, "/IpamDriver.GetCapabilities", d.capabilities)
	handleBare(h, "/IpamDriver.GetDefaultAddressSpaces", addressSpaces)
	handle(h, "/IpamDriver.RequestPool", func(r protocol.RequestPoolRequest) (protocol.RequestPoolResponse, error) {
		pool, err := d.requestPool(r, tagged)
		return protocol.RequestPoolResponse{PoolID: pool.String(), Pool: pool.Subnet.String()}, err
	})
	handle(h, "/IpamDriver.ReleasePool", noAnswer(d.releasePool))
	handle(h, requestAddressPath, d.requestAddress)
	handle(h, "/IpamDriver.ReleaseAddress", noAnswer(d.releaseAddress))

	handle(h, api.PickPath, d.Pick)
	handle(h, api.CheckPath, d.Check)
	handle(h, api.AuthorizePath, d.Authorize)
	handleBare(h, api.StatusPath, d.Status)
	handleBare(h, api.SampledPath, d.sampled)
	handleBare(h, api.BeginRepairPath, d.beginRepair)
	handle(h, api.RepairPath, d.repair)
	handle(h, api.SetPath, d.set)
	handle(h, api.ActivityPath, d.awaitActivity)
	handle(h, api.ForeignPath, noAnswer(d.setForeign))
	return h
}

func noAnswer[Request any](call func(Request) error) func(Request) (struct{}, error) {
	return func(r Request) (struct{}, error) { return struct{}{}, call(r) }
}

func handle[Request, Response any](h handler, path string, call func(Request) (Response, error)) {
	handleBody(h, path, func(body []byte) (response Response, err error) {
		if len(body) == 0 {
			// Taking this for a request without a pin would drop the user's subnet.
			return response, api.Refuse(api.Unavailable, "the request is empty, as Docker's retry is when the plugin was restarted during a call; "+
				"try again, and if that reports an overlap or an address in use, run 'safe-ipam repair'")
		}
		var request *Request
		if err = json.Unmarshal(body, &request); err == nil && request == nil {
			err = errors.New("it is null")
		}
		if err != nil {
			return response, fmt.Errorf("the request is not valid JSON for %s (%.200s), so nothing was changed", path, err.Error())
		}
		return call(*request)
	})
}

// handleBare handles a call that has no arguments.
func handleBare[Response any](h handler, path string, call func() (Response, error)) {
	handleBody(h, path, func([]byte) (Response, error) { return call() })
}

func handleBody[Response any](h handler, path string, call func([]byte) (Response, error)) {
	h.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		body, err := readBody(w, r)
		h.driver.answering.RLock()
		defer h.driver.answering.RUnlock()
		var response Response
		if err == nil {
			err = job.Safely(func() (err error) { response, err = call(body); return err })
		}
		if err != nil {
			reply(w, http.StatusInternalServerError, h.refusal(path, err))
			return
		}
		reply(w, http.StatusOK, response)
	})
}

// refusal logs and counts the error of a call, and returns it as the caller gets it.
func (h handler) refusal(path string, err error) api.Refusal {
	refusal, _ := errors.AsType[api.Refusal](err)
	refusal.Code, refusal.Message = cmp.Or(refusal.Code, api.BadRequest), text.Plain(err.Error())
	challenge := refusal.Code == api.OwnChallenge || refusal.Code == api.OtherChallenge
	if !challenge {
		h.driver.log.WithField("call", path[1:]).Warn("refused: " + err.Error())
		if strings.HasPrefix(path, "/IpamDriver.") {
			h.driver.activity.refused(refusal.Code)
		}
	}
	// The agent reads these from the engine: a container's record keeps why it got no address.
	if challenge || path == requestAddressPath {
		refusal.Message = refusal.Tagged()
	}
	return refusal
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	tooLarge := errors.New("the request is larger than 1 MiB, so nothing was changed")
	if r.ContentLength > maxBody {
		w.Header().Set("Connection", "close")
		return nil, tooLarge
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(ioTimeout))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if errors.As(err, new(*http.MaxBytesError)) {
		return nil, tooLarge
	}
	if err != nil {
		return nil, api.Refuse(api.Unavailable, "the request was cut off (%v), so nothing was changed; try again", err)
	}
	return body, control.SetReadDeadline(time.Time{})
}

// reply sends a whole reply before it returns. It states the length, because the
// engine reads no further than the JSON: after a chunked reply, it would hang up
// and dial again for each call.
func reply[T any](w http.ResponseWriter, status int, value T) {
	body, _ := json.Marshal(value) // None of our types can fail.
	w.Header().Set("Content-Type", sdk.DefaultContentTypeV1_1)
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Now().Add(ioTimeout))
	_, _ = w.Write(body)
	_ = control.Flush()
	_ = control.SetWriteDeadline(time.Time{})
}
