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
	"time"

	"github.com/sethvargo/go-retry"
	"golang.org/x/sys/unix"
)

// A Listener is a socket with its file.
type Listener struct {
	net.Listener
	// Release closes the socket and removes its file, if that is still ours: a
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
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, fmt.Errorf("locking %s: %w", dir.Name(), err)
	}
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

// ErrLocked says that another process has a lock.
var ErrLocked = errors.New("another run is still under way")

// TryLock takes a lock of this network namespace. It is an abstract socket, which needs
// no file that all users could write, and goes with its process.
func TryLock(name string) (unlock func(), _ error) {
	l, err := net.Listen("unix", "@"+name)
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w, so nothing was changed; 'ss -xlp src @%s' shows its process", ErrLocked, name)
	}
	return func() { _ = l.Close() }, err
}

// Lock is TryLock for up to five minutes. It calls waiting if it has to wait.
func Lock(ctx context.Context, name string, waiting func()) (unlock func(), _ error) {
	waiting = sync.OnceFunc(waiting)
	return retry.DoValue(ctx, retry.WithMaxDuration(5*time.Minute, retry.NewConstant(200*time.Millisecond)), func(context.Context) (func(), error) {
		unlock, err := TryLock(name)
		if errors.Is(err, ErrLocked) {
			waiting()
			err = retry.RetryableError(err)
		}
		return unlock, err
	})
}

const aclAttribute = "system.posix_acl_access"

// An Access says who may use a socket.
type Access struct {
	uid, gid int
	mode     fs.FileMode
	acl      string
}

// AccessTo returns the owner, the group, the mode and the ACL of the socket at path.
func AccessTo(path string) (Access, error) {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return Access{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	acl := make([]byte, 4096)
	n, err := unix.Getxattr(path, aclAttribute, acl)
	if unlessNoACL(err) != nil {
		return Access{}, &fs.PathError{Op: "getxattr", Path: path, Err: err}
	}
	return Access{int(stat.Uid), int(stat.Gid), fs.FileMode(stat.Mode).Perm(), string(acl[:max(n, 0)])}, nil
}

// Grant gives the socket at path this access, and at no moment any more.
func (a Access) Grant(path string) error {
	if err := errors.Join(os.Chmod(path, 0), unlessNoACL(unix.Removexattr(path, aclAttribute)), os.Lchown(path, a.uid, a.gid)); err != nil {
		return err
	}
	if a.acl != "" { // It holds the mode too.
		return unix.Lsetxattr(path, aclAttribute, []byte(a.acl), 0)
	}
	return os.Chmod(path, a.mode)
}

func unlessNoACL(err error) error {
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	return err
}
