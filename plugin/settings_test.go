package plugin

import (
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
func TestDamagedSettingsAreNotTakenForNone(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, store.SettingsName), []byte(`{"set": {"EXCL`), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg := Config{StateDir: dir, Start: settings.Start{Values: settings.Raw{settings.Pools: "10.9.0.0/16"}}}
	loaded(t, cfg).Close()
	s := loaded(t, cfg)
	if err := s.config.Load().Err; err == nil || !strings.Contains(err.Error(), "safe-ipam set") {
		t.Errorf("at the second start: %v", err)
	}
	if _, err := s.set(exclude("")); err != nil || s.config.Load().Err != nil {
		t.Errorf("after a set: %v, %v", err, s.config.Load().Err)
	}
}

func TestASetThatCannotBeStoredChangesNothing(t *testing.T) {
	dir := t.TempDir()
	s := loaded(t, Config{StateDir: dir})
	if err := os.Mkdir(filepath.Join(dir, store.SettingsName), 0o700); err != nil {
		t.Fatal(err)
	}
	if _, err := s.set(exclude("10.1.0.0/16")); err == nil || len(s.config.Load().Exclude) > 0 {
		t.Errorf("got %v, and EXCLUDE is %v", err, s.config.Load().Exclude)
	}
}
