package store

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Inherit moves the files that an upgrade has left in from, if any, into dir. It
// replaces none, so it can be interrupted and run again.
func Inherit(dir, from string) error {
	entries, err := os.ReadDir(from)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		source := filepath.Join(from, entry.Name())
		content, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		if _, err = os.Stat(filepath.Join(dir, entry.Name())); errors.Is(err, fs.ErrNotExist) {
			err = writeDurably(dir, entry.Name(), content)
		}
		if err != nil {
			return err
		}
		// If it stayed, it would one day stand in for a lost state, years out of date.
		if err := os.Remove(source); err != nil {
			return err
		}
	}
	return err
}

// TooNew reports whether a state file has a format that this release cannot open.
func TooNew(content []byte) (bool, error) {
	f, err := os.CreateTemp("", "safe-ipam-")
	if err != nil {
		return false, err
	}
	defer func() { _ = os.Remove(f.Name()) }()
	_, err = f.Write(content)
	if err := errors.Join(err, f.Close()); err != nil {
		return false, err
	}
	_, _, err = load(f.Name())
	return errors.Is(err, errTooNew), nil
}
