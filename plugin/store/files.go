package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
)

// SettingsName is the file for the values of the set command. It is apart from the
// state, because a repair can rebuild that and not them.
const SettingsName = "settings.json"

// ReadSettings returns the settings stored in dir.
func ReadSettings(dir string) (stored settings.Stored, _ error) {
	content, err := os.ReadFile(filepath.Join(dir, SettingsName))
	if errors.Is(err, fs.ErrNotExist) {
		return stored, nil
	}
	if err == nil {
		err = json.Unmarshal(content, &stored)
	}
	if err != nil {
		return settings.Stored{}, fmt.Errorf("%s cannot be read (%w)", SettingsName, err)
	}
	return stored, nil
}

// WriteSettings replaces the settings stored in dir.
func WriteSettings(dir string, stored settings.Stored) error {
	content, err := json.Marshal(stored)
	if err != nil {
		return err
	}
	return file.Replace(filepath.Join(dir, SettingsName), content, 0o600)
}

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

// TooNew reports whether a state file has a format that this release cannot open.
func TooNew(content []byte) (tooNew bool, _ error) {
	err := file.WithTemp(content, func(path string) {
		_, _, err := load(path)
		tooNew = errors.Is(err, errTooNew)
	})
	return tooNew, err
}
