package install

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"
)

// lock makes runs on one engine take turns. An abstract socket needs no file that all
// users could write, and goes with its process. Runs from different machines do not
// see it; they go by plugins' ids, and try again.
func lock(ctx context.Context, engineID string, waiting func()) (unlock func(), _ error) {
	name := fmt.Sprintf("@safe-ipam-install-%.8x", sha256.Sum256([]byte(engineID)))
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	for say := sync.OnceFunc(waiting); ; say() {
		l, err := net.Listen("unix", name)
		if !errors.Is(err, syscall.EADDRINUSE) {
			return func() { _ = l.Close() }, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("another install is still running, so nothing was changed; 'ss -xlp src %s' shows its process", name)
		case <-time.After(200 * time.Millisecond):
		}
	}
}
