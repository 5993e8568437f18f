package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"

	"safe-ipam/internal/file"
	"safe-ipam/ipam/state"
)

// lockTimeout bounds the wait for bbolt's own lock, which only a process that ignores the directory's can hold.
const lockTimeout = time.Second

// errDamaged marks a file that cannot be trusted, as opposed to one that cannot
// be reached just now.
var errDamaged = errors.New("the file is damaged")

func damaged(cause error) error {
	return fmt.Errorf("%w: %w", errDamaged, cause)
}

// A database is one bbolt file.
type database struct {
	path string

	// The fields below are nil while the file is closed.
	db     *bolt.DB
	file   *os.File // bbolt's own
	opened fs.FileInfo
}

// open opens a file that load has found sound, or makes one.
func (d *database) open() (err error) {
	keepFile := func(path string, flag int, perm os.FileMode) (_ *os.File, err error) {
		d.file, err = os.OpenFile(path, flag, perm)
		return d.file, err
	}
	if d.db, err = bolt.Open(d.path, 0o600, &bolt.Options{Timeout: lockTimeout, OpenFile: keepFile}); err != nil {
		return err
	}
	d.opened, err = d.file.Stat()
	return errors.Join(err, d.file.Chmod(0o600)) // A restored one may be readable to all.
}

func (d *database) close() (err error) {
	if d.db != nil {
		err, d.db = d.db.Close(), nil
	}
	return err
}

func (d *database) commit(write func(*writer), sync bool) error {
	d.db.NoSync = !sync
	return d.update(func(tx *bolt.Tx) error { return apply(tx, write) })
}

func (d *database) update(change func(*bolt.Tx) error) error {
	var txid int
	err := d.db.Update(func(tx *bolt.Tx) error {
		txid = tx.ID()
		return change(tx)
	})
	if err != nil {
		return err
	}
	return mirrorMeta(d.file, d.db.Info().PageSize, txid)
}

// replace makes a new file under another name, and moves it into place. So a
// crash or a full disk never leaves half a file, which would count as damage.
func (d *database) replace(records Records) error {
	draft := database{path: d.path + ".new"}
	_ = os.Remove(draft.path)
	err := draft.open()
	if err == nil {
		err = draft.update(func(tx *bolt.Tx) error { return initialise(tx, records) })
	}
	if err == nil {
		err = file.Rename(draft.path, d.path)
	}
	if err != nil {
		_ = os.Remove(draft.path)
		return errors.Join(err, draft.close())
	}
	_ = d.close() // That file is gone.
	draft.path = d.path
	*d = draft
	return nil
}

// restore writes the file again from the one that is open.
func (d *database) restore() error {
	var records Records
	err := d.db.View(func(tx *bolt.Tx) (err error) {
		records, _, err = read(tx)
		return err
	})
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(d.path), 0o700)); err != nil {
		return err
	}
	return d.replace(records)
}

// setAside gives a damaged file another name, and returns the name for state.Meta.
func (d *database) setAside() string {
	info, err := os.Stat(d.path)
	if err != nil {
		return state.Deleted
	}
	// The same name comes of each try, as on a full disk.
	aside := d.path + ".damaged-" + info.ModTime().UTC().Format("20060102T150405.000000000Z")
	if os.Link(d.path, aside) != nil && !file.IsAt(aside, info) {
		_ = os.Rename(d.path, aside)
	}
	_ = os.Chmod(aside, 0o600)
	return filepath.Base(aside)
}

// load reads and checks the whole file without writing to it.
func load(path string) (records Records, format int, err error) {
	bothMetas, err := checkPages(path)
	if err != nil {
		return records, format, err
	}
	// bbolt reports what it dislikes by panicking, or by faulting on its mmap.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			records = Records{}
			format = 0
			err = damaged(fmt.Errorf("%v", cause))
		}
	}()
	db, err := bolt.Open(path, 0o600, &bolt.Options{ReadOnly: true, Timeout: lockTimeout})
	if err != nil {
		return records, format, fmt.Errorf("opening %s: %w", path, err)
	}
	defer func() { _ = db.Close() }()
	err = db.View(func(tx *bolt.Tx) (err error) {
		for problem := range tx.Check() {
			err = damaged(problem)
		}
		if err == nil {
			records, format, err = read(tx)
		}
		return err
	})
	if err == nil && !bothMetas && format < 3 {
		return Records{}, 0, damaged(errors.New("a meta page fails its checksum, and in this format the other may lack a commit"))
	}
	return records, format, err
}
