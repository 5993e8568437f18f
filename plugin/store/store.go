// Package store keeps the state in one bbolt file, and a Swarm leader's in a log beside it.
package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	bolt "go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
)

// FileName is the state file's name inside its directory.
const FileName = "state.db"

// errDamaged marks a file that cannot be trusted, as opposed to one that cannot
// be reached just now.
var errDamaged = errors.New("the state file is damaged")

func damaged(cause error) error {
	return fmt.Errorf("%w: %w", errDamaged, cause)
}

// A Store is an open state file.
type Store struct {
	db       *bolt.DB
	dir      *os.File // locked, so that the lock outlasts a file that is set aside
	overlays *os.File // nil until it is first written
	// Damage says why Open set the previous file aside, if it did, and OverlayDamage why it ignored the log.
	Damage, OverlayDamage error
}

// Open opens the state in dir, or creates it, and returns all that it holds. A
// damaged file is set aside, one of an older format is migrated, and one of a newer
// format is left untouched.
func Open(dir string) (*Store, state.Records, error) {
	lock, err := lockDir(dir)
	if err != nil {
		return nil, state.Records{}, err
	}
	s := &Store{dir: lock}
	var records state.Records
	log, err := os.ReadFile(s.path(OverlaysName))
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		records, err = s.open(s.path(FileName))
	}
	if err != nil {
		return nil, state.Records{}, errors.Join(err, lock.Close())
	}
	records.Overlays, s.OverlayDamage = decodeLog(string(log))
	return s, records, nil
}

func (s *Store) path(name string) string {
	return filepath.Join(s.dir.Name(), name)
}

func lockDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = f.Close()
		return nil, fmt.Errorf("another safe-ipam is using %s; stop it, or give this one its own --state-dir (%w)", dir, err)
	}
	return f, nil
}

func (s *Store) open(path string) (state.Records, error) {
	records, format, err := load(path)
	if errors.Is(err, errDamaged) {
		s.Damage = err
		aside := path + ".damaged-" + time.Now().UTC().Format("20060102T150405.000000000Z")
		records = state.Records{Meta: &state.Meta{SetAside: filepath.Base(aside)}}
		err = s.create(path, aside, records)
	} else if errors.Is(err, fs.ErrNotExist) || err == nil && format < version {
		err = s.create(path, "", records)
	}
	if err != nil {
		return records, err
	}
	// The engine makes a plugin's directory readable to all, and a restored file
	// may be. A directory that holds anything else is not ours to close.
	entries, _ := os.ReadDir(s.dir.Name())
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
		return !strings.HasPrefix(e.Name(), FileName) && e.Name() != SettingsName && e.Name() != OverlaysName
	}) {
		_ = s.dir.Chmod(0o700)
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return records, err
	}
	s.db, err = bolt.Open(path, 0o600, &bolt.Options{Timeout: time.Second})
	return records, err
}

// create makes a new file under another name and then moves it into place, so
// that a crash or a full disk never leaves half a file, which would count as
// damage. The old file lives on as aside, if that is not empty.
func (s *Store) create(path, aside string, records state.Records) error {
	draft := path + ".new"
	_ = os.Remove(draft)
	defer func() { _ = os.Remove(draft) }()
	db, err := bolt.Open(draft, 0o600, nil)
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bolt.Tx) error { return initialise(tx, records) })
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	if aside != "" {
		// A second name keeps the loss on record even if we die here.
		if os.Link(path, aside) != nil {
			if err := os.Rename(path, aside); err != nil {
				return err
			}
		}
		_ = os.Chmod(aside, 0o600)
	}
	if err := os.Rename(draft, path); err != nil {
		return err
	}
	return s.dir.Sync()
}

// load reads and checks the whole file without writing to it.
func load(path string) (records state.Records, format int, err error) {
	if err := checkPages(path); err != nil {
		return records, format, err
	}
	// bbolt reports what it dislikes by panicking, or by faulting on its mmap.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = damaged(fmt.Errorf("%v", cause))
		}
	}()
	db, err := bolt.Open(path, 0o600, &bolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return records, format, fmt.Errorf("opening %s: %w", path, err)
	}
	defer func() { _ = db.Close() }()
	err = db.View(func(tx *bolt.Tx) error {
		var inconsistent error
		for problem := range tx.Check() {
			inconsistent = damaged(problem)
		}
		if inconsistent != nil {
			return inconsistent
		}
		records, format, err = read(tx)
		return err
	})
	return records, format, err
}

// Commit writes change durably. If it fails, the change may or may not be on
// disk, and only opening the store again can tell.
func (s *Store) Commit(change state.Change) error {
	if !change.Overlays.Empty() {
		return s.writeOverlays(change.Overlays)
	}
	return s.db.Update(func(tx *bolt.Tx) error { return apply(tx, change) })
}

// Close releases the file.
func (s *Store) Close() error {
	_ = s.overlays.Close() // There may be none, and it buffers nothing.
	return errors.Join(s.db.Close(), s.dir.Close())
}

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
