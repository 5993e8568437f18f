// Package socket listens on a Unix socket that other processes may have used, and takes locks.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/file"
)

// A Listener is a socket with its file.
type Listener struct {
	net.Listener
	// Release closes the socket and removes its file, if the file is still ours: a
	// dead socket stalls every Docker command that scans for plugins.
	Release func()
}

// Listen takes the socket at path, unless a live process has it. Only its owner
// can connect.
func Listen(path string) (*Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("%w; run as root, or choose another --socket", err)
	}
	// Two instances that start together must not both find the socket dead.
	unlock, err := file.Lock(path+".lock", unix.LOCK_EX)
	if err != nil {
		return nil, fmt.Errorf("%w; run as root, or choose another --socket", err)
	}
	defer unlock()
	if err := removeIfDead(path); err != nil {
		return nil, err
	}

	// The file takes its mode from the socket, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		var chmod error
		err := conn.Control(func(fd uintptr) { chmod = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmod)
	}}
	l, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, fmt.Errorf("%w; run as root, or choose another --socket, of at most 107 bytes", err)
	}
	l.(*net.UnixListener).SetUnlinkOnClose(false)
	ours, _ := os.Lstat(path)
	return &Listener{l, sync.OnceFunc(func() {
		if now, err := os.Lstat(path); err == nil && os.SameFile(ours, now) {
			_ = os.Remove(path)
		}
		_ = l.Close()
	})}, nil
}

func removeIfDead(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket; move it away, or choose another --socket", path)
	}
	conn, err := net.Dial("unix", path)
	if errors.Is(err, unix.ECONNREFUSED) {
		return os.Remove(path)
	}
	if err == nil {
		_ = conn.Close()
	}
	return fmt.Errorf("another instance is already listening on %s; stop it first, or choose another --socket", path)
}

// IsLink reports whether a path is a symbolic link, and so leads to a stand-in for the usual listener.
func IsLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}

// IsLive reports whether a process listens at a path.
func IsLive(path string) bool {
	conn, err := net.Dial("unix", path)
	return err == nil && conn.Close() == nil
}
