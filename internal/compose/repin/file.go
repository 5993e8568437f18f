package repin

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/file"
)

// A File is one that a plan changes or makes.
type File struct {
	Path    string   `json:"path"`
	New     bool     `json:"new"`
	Changes []Change `json:"changes"`

	content, before []byte
	isOverride      bool
	// models are the files from which a new one takes its values.
	// It is no easier to read than any of them, and has the owner of the first.
	models []string
}

// openFile returns a file as it is now, which need not exist.
func openFile(path string, models ...string) (File, error) {
	content, err := file.Read(path)
	f := File{Path: path, New: errors.Is(err, fs.ErrNotExist), content: content, before: content, models: models}
	if f.New {
		return f, nil
	}
	return f, err
}

// target follows links, also to a file that is yet to be made. Mailcow's .env, for one, is a link.
func (f File) target() string {
	path := f.Path
	const mostLinks = 40 // As in the kernel.
	for range mostLinks {
		next, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(next) {
			next = filepath.Join(filepath.Dir(path), next)
		}
		path = next
	}
	return path
}

func (f File) write() error {
	perm := fs.FileMode(0o664)
	for _, model := range f.models {
		if info, err := os.Stat(model); err == nil {
			perm &= info.Mode()
		}
	}
	if err := file.Replace(f.target(), f.content, perm|0o600); err != nil {
		return err
	}
	if owner := new(unix.Stat_t); f.New && unix.Stat(f.models[0], owner) == nil {
		_ = os.Chown(f.target(), int(owner.Uid), int(owner.Gid)) // Only root may, and anyone else can go on using the file.
	}
	return nil
}

func (f File) undo() error {
	if f.New {
		return os.Remove(f.target())
	}
	return file.Replace(f.target(), f.before, 0o600)
}
