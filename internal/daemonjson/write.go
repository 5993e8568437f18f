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
	path, err := filepath.EvalSymlinks(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		// dockerd takes an empty file, so this is safe to stop at.
		if err := errors.Join(os.MkdirAll(filepath.Dir(f.path), 0o755), os.WriteFile(f.path, nil, 0o644)); err != nil {
			return err
		}
		return f.Write(content)
	}
	info, statErr := os.Stat(path)
	if err := errors.Join(err, statErr); err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".daemon.json-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	_, err = draft.Write(content)
	if owner, ok := info.Sys().(*syscall.Stat_t); ok {
		_ = draft.Chown(int(owner.Uid), int(owner.Gid)) // Only root may, and others own the draft already.
	}
	if err := errors.Join(err, draft.Chmod(info.Mode().Perm()), draft.Sync(), draft.Close()); err != nil {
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
