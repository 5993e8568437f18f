package plugin

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	protocol "github.com/docker/go-plugins-helpers/ipam"
	"github.com/sirupsen/logrus"

	"safe-ipam/internal/client"
	unixsocket "safe-ipam/internal/socket"
	"safe-ipam/ipam/codes"
)

// A trap panics in place of one log line, which the service writes mid-request.
type trap struct{ armed atomic.Bool }

func (*trap) Levels() []logrus.Level { return logrus.AllLevels }

func (t *trap) Fire(*logrus.Entry) error {
	if t.armed.Swap(false) {
		panic("boom")
	}
	return nil
}

func listen(t *testing.T, log *logrus.Logger) (socket string) {
	t.Helper()
	log.SetOutput(io.Discard)
	socket = filepath.Join(t.TempDir(), "s")
	l, err := unixsocket.Listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	s := newHandler(New(Config{}, log), false)
	go func() { _ = s.serve(t.Context(), l) }()
	return socket
}

func TestPanicEndsOnlyItsRequest(t *testing.T) {
	log, trap := logrus.New(), &trap{}
	log.AddHook(trap)
	socket := listen(t, log)
	release := func() error {
		_, err := client.Call[protocol.ReleasePoolRequest, struct{}](context.Background(), client.New(socket), "/IpamDriver.ReleasePool",
			protocol.ReleasePoolRequest{PoolID: "10.0.0.0/24"})
		return err
	}

	trap.armed.Store(true)
	if err := release(); !errors.As(err, new(codes.Refusal)) || !strings.Contains(err.Error(), "hit a bug (boom)") {
		t.Errorf("got %v", err)
	}
	if err := release(); err != nil {
		t.Errorf("the next request got %v", err)
	}
}

func TestRepliesStateTheirLength(t *testing.T) {
	conn, err := net.Dial("unix", listen(t, logrus.New()))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	replies := bufio.NewReader(conn)
	for call, status := range map[string]int{"GetCapabilities": http.StatusOK, "RequestPool": http.StatusInternalServerError} {
		_, _ = io.WriteString(conn, "POST /IpamDriver."+call+" HTTP/1.1\r\nHost: plugin\r\n\r\n")
		reply, err := http.ReadResponse(replies, nil)
		if err != nil {
			t.Fatal(err)
		}
		body, err := io.ReadAll(reply.Body)
		_ = reply.Body.Close()
		if err != nil || reply.StatusCode != status || reply.ContentLength != int64(len(body)) {
			t.Errorf("%s: got %s with length %d for %q, and %v", call, reply.Status, reply.ContentLength, body, err)
		}
	}
}
