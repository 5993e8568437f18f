package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"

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
	return writeDurably(dir, SettingsName, content)
}

func writeDurably(dir, name string, content []byte) error {
	if err := atomicwriter.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
		return err
	}
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}
