// Package store keeps the state in two bbolt files of one format. Each makes up for some of
// the other's loss, and shows that the other should be there.
package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
)

// The names inside the directory.
const (
	// FileName holds all that has to outlast a power cut.
	FileName = "state.db"
	// JournalName holds a copy of the settings, which no repair could rebuild, and a Swarm leader's
	// overlays. The overlays are not synced: a failover writes thousands, and after a reboot Swarm replays
	// them. An unsynced commit puts its whole file at risk in a power cut, and hence a second file.
	JournalName = "journal.db"

	lockName = FileName + ".lock"
)

// Records is all that a directory holds: the allocator's records, and the two parts of a settings.Record.
type Records struct {
	state.Records
	// Settings and Files are nil if there are none.
	Settings *settings.Stored
	Files    *settings.Files
}

// A Store is an open directory.
type Store struct {
	dir            string
	unlock         func()
	state, journal database
	settings       *settings.Stored

	// Damage says why Open found no state to go on from, and JournalDamage why it found no overlays.
	Damage, JournalDamage error
}

// Open opens the state in dir, or creates it, and returns all that it holds. A
// damaged file is set aside, one of an older format is migrated, and one of a newer
// format is left untouched.
func Open(dir string) (*Store, Records, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, Records{}, err
	}
	unlock, err := file.Lock(filepath.Join(dir, lockName), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("another safe-ipam is using %s; stop it, or give this one its own --state-dir", dir)
	}
	if err != nil {
		return nil, Records{}, err
	}
	s := &Store{
		dir:     dir,
		unlock:  unlock,
		state:   database{path: filepath.Join(dir, FileName)},
		journal: database{path: filepath.Join(dir, JournalName)},
	}
	records, err := s.open()
	if err != nil {
		return nil, Records{}, errors.Join(err, s.Close())
	}
	// dockerd makes a plugin's directory readable to all. One that holds anything else is not ours to close.
	entries, _ := os.ReadDir(dir)
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
		return !strings.HasPrefix(e.Name(), FileName) && e.Name() != JournalName
	}) {
		_ = os.Chmod(dir, 0o700)
	}
	return s, records, nil
}

func (s *Store) open() (Records, error) {
	records, format, err := load(s.state.path)
	if isFailure(err) {
		return records, err
	}
	if err == nil && format < version {
		_ = os.Remove(s.journal.path) // It is from before a roll back.
	}
	journal, _, journalErr := load(s.journal.path)
	switch {
	case isFailure(journalErr):
		return records, journalErr
	case errors.Is(journalErr, fs.ErrNotExist):
		var failure error
		if journal, s.JournalDamage, failure = readBesideFormat2(s.dir); failure != nil {
			return records, failure
		}
	case journalErr != nil:
		s.JournalDamage = journalErr
		journal.Settings = &settings.Stored{Lost: true}
	}
	if errors.Is(err, errDamaged) || err != nil && !errors.Is(journalErr, fs.ErrNotExist) {
		s.Damage = err
		records.Meta = &state.Meta{SetAside: s.state.setAside()}
		if errors.Is(journalErr, fs.ErrNotExist) && journal.Settings == nil {
			journal.Settings = &settings.Stored{Lost: true}
		}
	}

	// The state comes first, for a journal without one means a loss.
	if format == version {
		err = s.state.open()
	} else {
		records.Settings = journal.Settings
		err = s.state.replace(records)
	}
	s.settings = records.Settings
	records.Overlays = journal.Overlays
	if err == nil && journalErr == nil && reflect.DeepEqual(journal.Settings, s.settings) {
		err = s.journal.open()
	} else if err == nil {
		err = s.journal.replace(s.journalOf(journal.Overlays))
	}
	if err == nil {
		_ = os.Remove(filepath.Join(s.dir, settingsFile))
		_ = os.Remove(filepath.Join(s.dir, overlaysFile))
	}
	return records, err
}

// isFailure tells a file that cannot be read just now from one that is missing or damaged.
func isFailure(err error) bool {
	return err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errDamaged)
}

// journalOf returns the whole of a journal that has these overlays.
func (s *Store) journalOf(overlays state.Log) Records {
	return Records{Records: state.Records{Overlays: overlays}, Settings: s.settings}
}

// Commit writes change, durably unless it is about overlays. If it fails, the change may or
// may not be on disk, and only opening the store again can tell.
func (s *Store) Commit(change state.Change) error {
	write := func(w *writer) {
		w.records(change.Delete, false)
		w.records(change.Put, true)
		w.overlays(change.Overlays)
	}
	switch {
	case change.Overlays.Whole:
		return s.journal.replace(s.journalOf(change.Overlays))
	case !change.Overlays.Empty():
		return s.journal.commit(write, false)
	}
	return s.state.commit(write, true)
}

// CommitSettings is Commit for the settings and the files. Either is left as it is if it is nil.
func (s *Store) CommitSettings(stored *settings.Stored, files *settings.Files) error {
	if stored != nil {
		if err := s.journal.commit(func(w *writer) { w.settings(stored, nil) }, true); err != nil {
			return err
		}
	}
	if err := s.state.commit(func(w *writer) { w.settings(stored, files) }, true); err != nil {
		return err
	}
	s.settings = cmp.Or(stored, s.settings)
	return nil
}

// Restore writes again any file that was deleted or replaced while it was open, and reports whether there was one.
func (s *Store) Restore() (restored bool, err error) {
	for _, d := range []*database{&s.state, &s.journal} {
		if err == nil && !file.IsAt(d.path, d.opened) {
			restored, err = true, d.restore()
		}
	}
	return restored, err
}

// CheckRoom fails while the disk could not take another commit.
func (s *Store) CheckRoom() error {
	const commitSize = 64 << 10
	path := s.state.path + ".room"
	defer func() { _ = os.Remove(path) }()
	return file.Replace(path, make([]byte, commitSize), 0o600)
}

// Close releases the files.
func (s *Store) Close() error {
	defer s.unlock()
	return errors.Join(s.state.close(), s.journal.close())
}
