// Package fallback makes the guard fail open, which dockerd has no setting for.
//
// dockerd dials the guard's socket by its path for each new connection. Under supervision that path
// is a link. It leads to the agent while the agent is healthy, and otherwise to a fallback that allows every
// call. So failing open takes no reload of dockerd, no room on a disk, and nothing of the agent.
//
// Under systemd both the link and the fallback are the work of units, so that they need no program
// of ours either: see ../units. Under wrap they are the work of this package.
package fallback

import (
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"safe-ipam/internal/docker"
)

// The files of a supervised guard. They are outside /run/docker, which people remove to reset Docker.
const (
	Dir         = "/run/docker-guard"
	Socket      = Dir + "/fallback.sock"
	AgentSocket = Dir + "/agent.sock"

	// lapse is touched for each call that the fallback allows, and becomes lastLapse when the guard is back.
	lapse     = Dir + "/lapse"
	lastLapse = Dir + "/last-lapse"
)

// Variable is set to AgentSocket for an agent that is supervised.
const Variable = "SAFE_IPAM_GUARD_SOCKET"

// Path returns where dockerd looks for the guard.
func Path() string {
	return docker.SocketOf(docker.HostAgentName)
}

// Link sends dockerd's next connections to Socket or AgentSocket.
func Link(socket string) error {
	if now, _ := os.Readlink(Path()); now == socket {
		return nil
	}
	if socket == AgentSocket {
		_ = os.Rename(lapse, lastLapse) // There may have been none.
	}
	return errors.Join(os.MkdirAll(filepath.Dir(Path()), 0o700), renameio.Symlink(socket, Path()))
}

// Serve is the fallback. It calls began for the first call of each lapse.
func Serve(l net.Listener, began func()) error {
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if first := recordCall(); first {
			began()
		}
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, `{"Allow": true, "Implements": ["authz"]}`)
	})}
	server.SetKeepAlivesEnabled(false) // A connection that dockerd kept would go on past the guard's return.
	return server.Serve(l)
}

// recordCall touches the lapse's file, and reports whether the call is the first of its lapse.
// Only one of many calls at once can create the file. If none can, each counts as the first.
func recordCall() (first bool) {
	created, err := os.OpenFile(lapse, os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		_ = os.WriteFile(lapse, nil, 0o644)
		return false
	}
	if err == nil {
		_ = created.Close()
	}
	return true
}

// Ready reports whether there is a fallback.
func Ready() bool {
	return !modified(Socket).IsZero()
}

// Lapsing reports whether the fallback has allowed a call, and the guard has not been back since.
func Lapsing() bool {
	return !modified(lapse).IsZero()
}

// Answers reports whether the fallback allows a call that is made of dockerd.
func Answers(call func()) bool {
	if now, _ := os.Readlink(Path()); now != Socket {
		return false
	}
	_ = os.Chtimes(lapse, time.Time{}, time.Unix(0, 0)) // There may be none yet.
	call()
	return modified(lapse).Unix() > 0
}

// LastLapse returns when the last lapse that is over allowed its last call. It is zero if there was none.
func LastLapse() time.Time {
	return modified(lastLapse)
}

func modified(path string) time.Time {
	info, err := os.Stat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
