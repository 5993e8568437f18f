package plugin

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sirupsen/logrus"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam"
	"safe-ipam/plugin/store"
)

func loaded(t *testing.T, cfg Config) *Driver {
	log := logrus.New()
	log.SetOutput(io.Discard)
	s := New(cfg, log)
	t.Cleanup(s.Close)
	if err := s.do(func(*ipam.Allocator) {}); err != nil {
		t.Fatal(err)
	}
	return s
}

func exclude(value string) []settings.Edit {
	return []settings.Edit{{Name: settings.Exclude, Op: settings.Assign, Value: value}}
}

// Going on without them would give out what EXCLUDE protects.
func TestDamagedSettingsOfFormat2AreNotTakenForNone(t *testing.T) {
	for _, content := range []string{`{"set": {"EXCL`, `{"set": {"EXCLUDF": "10.1.0.0/16"}}`, `{"sex": {"EXCLUDE": "10.1.0.0/16"}}`} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "settings.json"), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		cfg := Config{StateDir: dir, Start: settings.Start{Values: settings.Raw{settings.Exclude: "10.9.0.0/16"}}}
		s := loaded(t, cfg)
		if _, err := s.set([]settings.Edit{{Name: settings.Exclude, Op: settings.Add, Value: "10.2.0.0/16"}}); err == nil {
			t.Errorf("%s: an entry was added to a list that is lost", content)
		}
		if _, err := s.set([]settings.Edit{{Name: settings.LogLevel, Op: settings.Assign, Value: "debug"}}); err != nil {
			t.Fatal(err)
		}
		s.Close()
		s = loaded(t, cfg)
		if err := s.config.Load().Err; err == nil || !strings.Contains(err.Error(), "safe-ipam set") {
			t.Errorf("%s, after another set and a restart: %v", content, err)
		}
		if _, err := s.set(exclude("")); err != nil || s.config.Load().Err != nil {
			t.Errorf("after EXCLUDE is set: %v, %v", err, s.config.Load().Err)
		}
	}
}

func TestASetThatCannotBeStoredChangesNothing(t *testing.T) {
	dir := t.TempDir()
	s := loaded(t, Config{StateDir: dir})
	// Nothing can take the place of a directory.
	if path := filepath.Join(dir, store.FileName); errors.Join(os.Remove(path), os.Mkdir(path, 0o700)) != nil {
		t.Fatal("cannot block the state file")
	}
	if _, err := s.set(exclude("10.1.0.0/16")); err == nil || len(s.config.Load().Exclude) > 0 {
		t.Errorf("got %v, and EXCLUDE is %v", err, s.config.Load().Exclude)
	}
}
