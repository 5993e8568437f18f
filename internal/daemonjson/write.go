package daemonjson

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Replace is Write, but it keeps the old file under a new name, which it returns.
func (f *File) Replace(content []byte) (backup string, err error) {
	err = f.write(content, func(path string) (err error) {
		backup = path + ".bak"
		for n := 1; ; n++ {
			if err = os.Link(path, backup); !errors.Is(err, fs.ErrExist) {
				return err
			}
			backup = fmt.Sprintf("%s.bak.%d", path, n)
		}
	})
	return backup, err
}

// Write puts content in the file's place in one step, which a power cut does not undo.
func (f *File) Write(content []byte) error {
	return f.write(content, func(string) error { return nil })
}

// Restore puts back the file as it was read.
func (f *File) Restore() error {
	if f.original == nil {
		path, err := filepath.EvalSymlinks(f.path)
		if err != nil {
			return err
		}
		return os.Remove(path)
	}
	return f.Write(f.original)
}

func (f *File) write(content []byte, keep func(path string) error) error {
	path, err := f.realPath()
	if err != nil {
		return err
	}
	mode, owner := fs.FileMode(0o644), (*syscall.Stat_t)(nil)
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
		keep = func(string) error { return nil }
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", path)
	default:
		mode, owner = info.Mode().Perm(), info.Sys().(*syscall.Stat_t)
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".daemon.json-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	_, err = draft.Write(content)
	if owner != nil {
		_ = draft.Chown(int(owner.Uid), int(owner.Gid)) // Only root may, and others own the draft already.
	}
	if err := errors.Join(err, draft.Chmod(mode), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := keep(path); err != nil {
		return err
	}
	if err := os.Rename(draft.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// realPath follows links, and makes the directory of a file that does not exist yet.
func (f *File) realPath() (string, error) {
	path, err := filepath.EvalSymlinks(f.path)
	if !errors.Is(err, fs.ErrNotExist) {
		return path, err
	}
	if path, err = os.Readlink(f.path); err != nil {
		path = f.path
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(f.path), path)
	}
	return path, os.MkdirAll(filepath.Dir(path), 0o755)
}
