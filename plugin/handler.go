// Package plugin is the IPAM driver. It speaks Docker's protocol on Unix sockets, joins the
// host's snapshot, the allocator and the store, and logs each decision. The same sockets
// carry the calls of the command line and the agent.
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
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
)

const (
	maxBody = 1 << 20
	// MaxQuestion is for safe-ipam's own calls, which may carry range files.
	MaxQuestion = 64 << 20
	// ioTimeout is how long a client may take to send a body or to read a reply.
	ioTimeout = 30 * time.Second
	drainTime = 300 * time.Millisecond

	capabilitiesPath   = "/IpamDriver.GetCapabilities"
	addressSpacesPath  = "/IpamDriver.GetDefaultAddressSpaces"
	requestAddressPath = "/IpamDriver.RequestAddress"
)

// A handler is go-plugins-helpers', with routes of our own. The routes of its
// ipam package read a body of any size, and answer an empty one with "EOF".
type handler struct {
	sdk.Handler
	driver *Driver
}

// newHandler returns the handler for a managed plugin's tagged name, or for the bare one.
func newHandler(d *Driver, tagged bool) handler {
	h := handler{sdk.NewHandler(`{"Implements": ["IpamDriver"]}`), d}
	handle(h, capabilitiesPath, func(api.None) (protocol.CapabilitiesResponse, error) {
		_ = d.do((*ipam.Allocator).DockerdStarted) // dockerd must get its answer, whatever the state.
		// It asks for no replay, which looks like a new pin and would be refused for overlapping its own bridge.
		return protocol.CapabilitiesResponse{}, nil
	})
	handle(h, addressSpacesPath, func(api.None) (protocol.AddressSpacesResponse, error) { return addressSpaces(), nil })
	handle(h, "/IpamDriver.RequestPool", func(r protocol.RequestPoolRequest) (protocol.RequestPoolResponse, error) {
		pool, err := d.requestPool(r, tagged)
		return protocol.RequestPoolResponse{PoolID: pool.String(), Pool: pool.Subnet.String()}, err
	})
	handle(h, "/IpamDriver.ReleasePool", d.releasePool)
	handle(h, requestAddressPath, d.requestAddress)
	handle(h, "/IpamDriver.ReleaseAddress", d.releaseAddress)

	handle(h, api.PickMethod, d.pick)
	handle(h, api.CheckMethod, d.check)
	handle(h, api.SpaceMethod, d.space)
	handle(h, api.AuthorizeMethod, d.Authorize)
	handle(h, api.StatusMethod, d.status)
	handle(h, api.SampledMethod, d.sampled)
	handle(h, api.BeginRepairMethod, d.beginRepair)
	handle(h, api.RepairMethod, d.repair)
	handle(h, api.SetMethod, d.set)
	handle(h, api.FilesMethod, d.files)
	handle(h, api.LoadFilesMethod, answeringNothing(d.loadFiles))
	handle(h, api.ActivityMethod, d.awaitActivity)
	handle(h, api.AgentMethod, d.hearAgent)
	handle(h, api.ForeignMethod, d.setForeign)
	handle(h, api.DockerdRangesMethod, answeringNothing(d.NoteDockerdRanges))
	return h
}

func answeringNothing[Request any](call func(Request) error) func(Request) (api.None, error) {
	return func(req Request) (api.None, error) { return api.None{}, call(req) }
}

func addressSpaces() protocol.AddressSpacesResponse {
	return protocol.AddressSpacesResponse{LocalDefaultAddressSpace: localSpace, GlobalDefaultAddressSpace: globalSpace}
}

func handle[Request, Response any](h handler, method api.Method[Request, Response], call func(Request) (Response, error)) {
	h.HandleFunc(string(method), func(w http.ResponseWriter, r *http.Request) {
		request, err := decode[Request](w, r)
		h.driver.answering.RLock()
		defer h.driver.answering.RUnlock()
		var response Response
		if err == nil {
			err = job.Safely(func() (err error) {
				response, err = call(request)
				return err
			})
		}
		if h.driver.draining.Load() {
			w.Header().Set("Connection", "close")
		}
		if err != nil {
			reply(w, http.StatusInternalServerError, h.refusal(string(method), err))
			return
		}
		reply(w, http.StatusOK, response)
	})
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	limit := int64(maxBody)
	if strings.HasPrefix(r.URL.Path, "/SafeIPAM.") {
		limit = MaxQuestion
	}
	tooLarge := fmt.Errorf("the request is larger than %d MiB, so nothing was changed", limit>>20)
	if r.ContentLength > limit {
		w.Header().Set("Connection", "close")
		return nil, tooLarge
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(ioTimeout))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if errors.As(err, new(*http.MaxBytesError)) {
		return nil, tooLarge
	}
	if err != nil {
		return nil, codes.Refuse(codes.Unavailable, "the request was cut off (%v), so nothing was changed; try again", err)
	}
	return body, control.SetReadDeadline(time.Time{})
}

func decode[Request any](w http.ResponseWriter, r *http.Request) (none Request, _ error) {
	body, err := readBody(w, r)
	if _, bare := any(none).(api.None); bare || err != nil {
		return none, err
	}
	if len(body) == 0 {
		// dockerd's retry has no body: https://github.com/moby/moby/issues/39331
		// Taking it for a request without a pin would drop the user's subnet.
		return none, codes.Refuse(codes.Unavailable,
			"the request is empty, as Docker's retry is when the plugin was restarted during a call; "+
				"try again, and if that reports an overlap or an address in use, run 'safe-ipam repair'")
	}
	var request *Request
	err = json.Unmarshal(body, &request)
	if err != nil || request == nil {
		return none, fmt.Errorf("the request is not valid JSON for %s (%.200s), so nothing was changed", r.URL.Path,
			cmp.Or(err, errors.New("it is null")).Error())
	}
	return *request, nil
}

// refusal logs and counts the error of a call, and returns it as the caller gets it.
func (h handler) refusal(path string, err error) codes.Refusal {
	refusal, _ := errors.AsType[codes.Refusal](err)
	refusal.Code = cmp.Or(refusal.Code, codes.BadRequest)
	refusal.Message = text.Plain(err.Error())
	challenge := refusal.Code == codes.OwnChallenge || refusal.Code == codes.OtherChallenge
	if !challenge {
		h.driver.log.WithField("call", path[1:]).Warn("refused: " + err.Error())
		if strings.HasPrefix(path, "/IpamDriver.") {
			h.driver.activity.refused(refusal.Code, false)
		}
	}
	// The agent reads these from dockerd: a container's record keeps why it got no address.
	if challenge || path == requestAddressPath {
		refusal.Message = refusal.Tagged()
	}
	return refusal
}

// reply sends a whole reply before it returns. It states the length, because
// dockerd reads no further than the JSON: after a chunked reply, it would hang up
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
