// Package store keeps the state in one bbolt file, and a Swarm leader's in a log beside it.
package store

import (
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
	overlays, err := s.readOverlays()
	if err == nil {
		records, err = s.open(s.path(FileName))
	}
	if err != nil {
		return nil, state.Records{}, errors.Join(err, lock.Close())
	}
	records.Overlays = overlays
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
	err = db.Update(func(tx *bolt.Tx) error {
		if err := initialise(tx); err != nil {
			return err
		}
		return apply(tx, state.Change{Put: records})
	})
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
