package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"
)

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
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	for say := sync.OnceFunc(waiting); ; say() {
		unlock, err := TryLock(name)
		if !errors.Is(err, ErrLocked) {
			return unlock, err
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(200 * time.Millisecond):
		}
	}
}
