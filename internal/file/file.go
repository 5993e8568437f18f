// Package file reads users' files within a limit, replaces files durably, and locks them.
package file

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Read returns the bytes of a user's file of at most 1 MiB. The path "-" is
// standard input. Errors name the file.
func Read(path string) ([]byte, error) {
	f, err := Open(path, 1)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(f)
}

// Open is Read with another limit, for a file that is read piece by piece. Each error names the file.
func Open(path string, mebibytes int64) (io.ReadCloser, error) {
	l := &limited{path: path, file: os.Stdin, mebibytes: mebibytes}
	if path == "-" {
		return io.NopCloser(l), nil
	}
	if info, err := os.Stat(path); err == nil && info.Size() > mebibytes<<20 {
		return nil, l.tooLarge()
	}
	var err error
	if l.file, err = os.Open(path); err != nil {
		return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	}
	return l, nil
}

// limited is a file that fails once too much is read from it. The size of a pipe is not known before.
type limited struct {
	path      string
	file      *os.File
	mebibytes int64
	size      int64
}

func (l *limited) Read(p []byte) (int, error) {
	n, err := l.file.Read(p)
	l.size += int64(n)
	switch {
	case l.size > l.mebibytes<<20:
		return 0, l.tooLarge()
	case err != nil && !errors.Is(err, io.EOF):
		return n, fmt.Errorf("%s: %w", l.path, errors.Unwrap(err))
	}
	return n, err
}

func (l *limited) Close() error { return l.file.Close() }

func (l *limited) tooLarge() error {
	return fmt.Errorf("%s is larger than the limit of %d MiB; split it, or check that it is the right file", l.path, l.mebibytes)
}

// Replace puts content at path in one step, which a power cut does not undo. A file that
// is there keeps its mode and its owner, and a new one gets perm.
func Replace(path string, content []byte, perm fs.FileMode) error {
	draft, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(perm),
		renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer func() { _ = draft.Cleanup() }()
	if old := new(unix.Stat_t); unix.Stat(path, old) == nil {
		_ = draft.Chown(int(old.Uid), int(old.Gid)) // Only root may, and others own the draft already.
	}
	if _, err := draft.Write(content); err != nil {
		return err
	}
	if err := draft.CloseAtomicallyReplace(); err != nil {
		return err
	}
	return syncName(path)
}

// Rename is os.Rename within a directory, but a power cut does not undo it.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return syncName(to)
}

func syncName(path string) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// WithTemp calls use with the path of a temporary file that holds content.
func WithTemp(content []byte, use func(path string)) error {
	f, err := os.CreateTemp("", "safe-ipam-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(f.Name()) }()
	_, err = f.Write(content)
	if err = errors.Join(err, f.Close()); err == nil {
		use(f.Name())
	}
	return err
}

// Lock takes a lock that goes with its process. It is a file that only its owner can open, since
// whoever can open a file or a directory can hold its lock for ever. How is as for flock(2).
func Lock(path string, how int) (unlock func(), _ error) {
	for {
		f, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY|unix.O_NOFOLLOW, 0o600)
		if err != nil {
			return nil, err
		}
		if err := unix.Flock(int(f.Fd()), how); err != nil {
			return nil, errors.Join(err, f.Close())
		}
		if opened, _ := f.Stat(); IsAt(path, opened) { // Otherwise its last holder has removed it.
			return func() {
				if IsAt(path, opened) {
					_ = os.Remove(path)
				}
				_ = f.Close()
			}, nil
		}
		_ = f.Close()
	}
}

// IsAt reports whether a path still leads to a file.
func IsAt(path string, info fs.FileInfo) bool {
	now, err := os.Stat(path)
	return err == nil && os.SameFile(info, now)
}
