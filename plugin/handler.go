// Package plugin speaks Docker's IPAM protocol on Unix sockets, and carries the
// command line's questions over the same sockets.
package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/docker/go-plugins-helpers/sdk"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/api"
	"safe-ipam/internal/service"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
)

const (
	maxBody = 1 << 20
	// patience is how long a client may take to send a body or to read a reply.
	patience = 30 * time.Second
)

// A server is go-plugins-helpers' handler with routes of our own. Those of its
// ipam package read a body of any size, and answer an empty one with "EOF".
type server struct {
	sdk.Handler
	svc *service.Service
	log logrus.FieldLogger
	// working is held for reading from a request's decision until its reply is
	// sent, so that stopping never loses the reply to something committed.
	working *sync.RWMutex
}

// A quiet error is part of a normal exchange, and is not worth a warning.
type quiet struct{ error }

func newServer(svc *service.Service, log logrus.FieldLogger) *server {
	return (&server{svc: svc, log: log, working: new(sync.RWMutex)}).forName(false)
}

// forName returns a server that shares this one's work, for the tagged name or for the bare one.
func (s *server) forName(tagged bool) *server {
	s = &server{sdk.NewHandler(`{"Implements": ["IpamDriver"]}`), s.svc, s.log, s.working}
	svc, d := s.svc, driver{s.svc, tagged}
	handleBare(s, "/IpamDriver.GetCapabilities", d.GetCapabilities)
	handleBare(s, "/IpamDriver.GetDefaultAddressSpaces", d.GetDefaultAddressSpaces)
	handle(s, "/IpamDriver.RequestPool", d.RequestPool)
	handle(s, "/IpamDriver.ReleasePool", func(r *protocol.ReleasePoolRequest) (struct{}, error) { return struct{}{}, d.ReleasePool(r) })
	handle(s, "/IpamDriver.RequestAddress", d.RequestAddress)
	handle(s, "/IpamDriver.ReleaseAddress", func(r *protocol.ReleaseAddressRequest) (struct{}, error) { return struct{}{}, d.ReleaseAddress(r) })

	handle(s, api.PickPath, func(r *api.PickRequest) (api.Verdict, error) { return svc.Pick(*r) })
	handle(s, api.CheckPath, func(r *[]api.Pin) ([]api.Verdict, error) { return svc.Check(*r) })
	handleBare(s, api.StatusPath, svc.Status)
	handleBare(s, api.BeginRepairPath, svc.BeginRepair)
	handle(s, api.RepairPath, func(r *api.RepairRequest) ([]api.Step, error) { return svc.Repair(*r) })
	handle(s, api.SetPath, func(r *[]settings.Edit) (api.SetResult, error) { return svc.Set(*r) })
	handleBare(s, api.SampledPath, svc.Sampled)
	handle(s, api.PulsePath, func(r *api.PulseRequest) (api.Pulse, error) { return svc.Pulse(*r), nil })
	handle(s, api.ForeignPath, func(r *[]api.ForeignSubnet) (struct{}, error) { return struct{}{}, svc.SetForeign(*r) })
	handle(s, api.VetPath, func(r *api.Vetting) (api.Ruling, error) { return svc.Vet(*r) })
	return s
}

func handle[Request, Response any](s *server, path string, call func(*Request) (Response, error)) {
	handleBody(s, path, func(body []byte) (response Response, err error) {
		var request *Request
		if len(body) == 0 {
			// Taking this for a request without a pin would drop the user's subnet.
			return response, errors.New("the request is empty, as Docker's retry is when the plugin was restarted during a call; " +
				"try again, and if that reports an overlap or an address in use, run 'safe-ipam repair'")
		}
		if err = json.Unmarshal(body, &request); err == nil && request == nil {
			err = errors.New("it is null")
		}
		if err != nil {
			return response, fmt.Errorf("the request is not valid JSON for %s (%.200s), so nothing was changed", path, err.Error())
		}
		return call(request)
	})
}

// handleBare handles a call that has no arguments.
func handleBare[Response any](s *server, path string, call func() (Response, error)) {
	handleBody(s, path, func([]byte) (Response, error) { return call() })
}

func handleBody[Response any](s *server, path string, call func([]byte) (Response, error)) {
	s.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		body, err := readBody(w, r)
		s.working.RLock()
		defer s.working.RUnlock()
		if err == nil {
			body, err = answer(s, call, body)
		}
		if err == nil {
			reply(w, http.StatusOK, body)
			return
		}
		if !errors.As(err, new(quiet)) {
			s.log.WithField("call", path[1:]).Warn("refused: " + err.Error())
			if strings.HasPrefix(path, "/IpamDriver.") {
				s.svc.Refused(err)
			}
		}
		body, _ = json.Marshal(protocol.NewErrorResponse(text.Plain(err.Error())))
		reply(w, http.StatusInternalServerError, body)
	})
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	tooLarge := errors.New("the request is larger than 1 MiB, so nothing was changed")
	if r.ContentLength > maxBody {
		w.Header().Set("Connection", "close")
		return nil, tooLarge
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(patience))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if errors.As(err, new(*http.MaxBytesError)) {
		return nil, tooLarge
	}
	if err != nil {
		return nil, fmt.Errorf("the request was cut off (%w), so nothing was changed; try again", err)
	}
	return body, control.SetReadDeadline(time.Time{})
}

// answer makes the call, and keeps a panic in it from ending more than its request.
func answer[Response any](s *server, call func([]byte) (Response, error), body []byte) (_ []byte, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			s.log.WithField("stack", string(debug.Stack())).Errorf("panic: %v", cause)
			err = fmt.Errorf("safe-ipam hit a bug (%v); try again, and report it with the plugin's log", cause)
		}
	}()
	response, err := call(body)
	if err != nil {
		return nil, err
	}
	return json.Marshal(response)
}

// reply sends a whole reply before it returns. It states the length, because the
// engine reads no further than the JSON: after a chunked reply, it would hang up
// and dial again for each call.
func reply(w http.ResponseWriter, status int, body []byte) {
	w.Header().Set("Content-Type", sdk.DefaultContentTypeV1_1)
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Now().Add(patience))
	_, _ = w.Write(body)
	_ = control.Flush()
	_ = control.SetWriteDeadline(time.Time{})
}
