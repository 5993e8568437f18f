// Package file reads users' files within a limit, and replaces files durably.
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
	const limit = 1 << 20
	f := os.Stdin
	if path != "-" {
		var err error
		if f, err = os.Open(path); err != nil {
			return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
		}
		defer func() { _ = f.Close() }()
	}
	b, err := io.ReadAll(io.LimitReader(f, limit+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	case len(b) > limit:
		return nil, fmt.Errorf("%s is larger than the limit of 1 MiB; split it, or check that it is the right file", path)
	}
	return b, nil
}

// Replace puts content at path in one step, which a power cut does not undo. A file that
// is there keeps its mode and its owner, and a new one gets perm.
func Replace(path string, content []byte, perm fs.FileMode) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	draft, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir.Name()), renameio.WithStaticPermissions(perm), renameio.WithExistingPermissions())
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
	return dir.Sync()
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
