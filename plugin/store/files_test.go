package store

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	bolt "go.etcd.io/bbolt"

	"safe-ipam/internal/settings"
)

func TestInheritReplacesNothingAndLeavesNothing(t *testing.T) {
	dir, from := t.TempDir(), t.TempDir()
	write := func(dir, name, content string) error {
		return os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600)
	}
	err := errors.Join(write(from, FileName, "old"), write(from, JournalName, "set"), write(dir, FileName, "new"))
	if err := errors.Join(err, Inherit(dir, from), Inherit(dir, filepath.Join(from, "none"))); err != nil {
		t.Fatal(err)
	}
	state, _ := os.ReadFile(filepath.Join(dir, FileName))
	stored, _ := os.ReadFile(filepath.Join(dir, JournalName))
	if left, _ := os.ReadDir(from); string(state) != "new" || string(stored) != "set" || len(left) > 0 {
		t.Errorf("got %q and %q, with %v left", state, stored, left)
	}
}

func TestOnlyALaterFormatIsTooNew(t *testing.T) {
	dir := t.TempDir()
	s, _, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	current, _ := os.ReadFile(filepath.Join(dir, FileName))
	err = s.state.db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte(metaBucket)).Put([]byte(versionKey), []byte("99")) })
	if err := errors.Join(err, s.Close()); err != nil {
		t.Fatal(err)
	}
	later, _ := os.ReadFile(filepath.Join(dir, FileName))
	for name, content := range map[string][]byte{"current": current, "later": later, "damaged": current[:5000], "none": nil} {
		_, err := EditSettings(map[string][]byte{FileName: content}, func(s settings.Stored) settings.Stored { return s })
		if errors.Is(err, ErrTooNew) != (name == "later") || isFailure(err) != (name == "later") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
