package store

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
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
		_, err = os.Stat(filepath.Join(dir, entry.Name()))
		if errors.Is(err, fs.ErrNotExist) {
			err = file.Replace(filepath.Join(dir, entry.Name()), content, 0o600)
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

// EditSettings passes the settings in a copy of a directory's files to edit, and returns the
// files with its result. If that is no change, they keep their format.
func EditSettings(files map[string][]byte, edit func(settings.Stored) settings.Stored) (map[string][]byte, error) {
	dir, err := os.MkdirTemp("", "safe-ipam-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
			return nil, err
		}
	}
	s, records, err := Open(dir)
	if err != nil {
		return nil, err
	}
	stored := *cmp.Or(records.Settings, &settings.Stored{})
	edited := edit(stored)
	if edited.Equal(stored) {
		return files, s.Close()
	}
	if err := errors.Join(s.CommitSettings(&edited, nil), s.Close()); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	files = map[string][]byte{}
	for _, entry := range entries {
		if files[entry.Name()], err = os.ReadFile(filepath.Join(dir, entry.Name())); err != nil {
			break
		}
	}
	return files, err
}
