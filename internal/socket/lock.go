package socket

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"sync"
	"time"

	"github.com/sethvargo/go-retry"
)

// ErrLocked says that another process has a lock.
var ErrLocked = errors.New("another run is still under way")

// A Lock makes the users of a dockerd take turns, within a network namespace.
//
// They have no directory in common that others could not write to, so it is made of abstract sockets,
// which also go with their processes. Anyone can bind any abstract name. So each contender binds a name of
// its own, and yields to the others that it then finds, but only if their users may use dockerd.
type Lock struct {
	Name string
	// Engine is the path of dockerd's socket, if it has one here. Root and this user count in any case.
	Engine string
}

// Try takes the lock if it is free.
func (l Lock) Try() (unlock func(), _ error) {
	own := "@" + l.Name + "/" + rand.Text()
	listener, err := net.Listen("unix", own)
	if err != nil {
		return nil, err
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	if err := l.checkOthers(own); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return func() { _ = listener.Close() }, nil
}

func (l Lock) checkOthers(own string) error {
	sockets, err := os.ReadFile("/proc/net/unix")
	access, _ := AccessTo(l.Engine)
	for _, name := range regexp.MustCompile(`@`+regexp.QuoteMeta(l.Name)+`/\w+`).FindAllString(string(sockets), -1) {
		if name == own {
			continue
		}
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: name})
		if err != nil {
			continue
		}
		peer, err := PeerOf(conn)
		_ = conn.Close()
		if err == nil && (peer.UID == 0 || int(peer.UID) == os.Geteuid() || access.admits(peer)) {
			return fmt.Errorf("%w, so nothing was changed; 'ss -xlp src %s' shows its process", ErrLocked, name)
		}
	}
	return err
}

// Take is Try for up to five minutes. It calls waiting if it has to wait.
func (l Lock) Take(ctx context.Context, waiting func()) (unlock func(), _ error) {
	const (
		pause    = 200 * time.Millisecond
		patience = 5 * time.Minute
	)
	waiting = sync.OnceFunc(waiting)
	pauses := retry.WithJitterPercent(50, retry.NewConstant(pause)) // Two that start together both yield.
	return retry.DoValue(ctx, retry.WithMaxDuration(patience, pauses), func(context.Context) (func(), error) {
		unlock, err := l.Try()
		if errors.Is(err, ErrLocked) {
			waiting()
			err = retry.RetryableError(err)
		}
		return unlock, err
	})
}
