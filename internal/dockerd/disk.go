package dockerd

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"safe-ipam/internal/file"
)

// Save puts the file on the disk in one step, which a power cut does not undo. One that is absent is removed there.
func (f *File) Save() error {
	if f.IsAbsent() {
		return f.Remove()
	}
	path := f.realPath()
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return file.Replace(path, f.Bytes(), 0o644)
}

// Remove deletes the file, and leaves any link to it.
func (f *File) Remove() error {
	return os.Remove(f.realPath())
}

// realPath follows links, also to a file that does not exist yet.
func (f *File) realPath() string {
	if path, err := filepath.EvalSymlinks(f.path); err == nil {
		return path
	}
	path, err := os.Readlink(f.path)
	switch {
	case err != nil:
		return f.path
	case filepath.IsAbs(path):
		return path
	}
	return filepath.Join(filepath.Dir(f.path), path)
}

// Unwritable says why not even root can save the file, if root cannot. The reason follows the file's name in a sentence.
func (f *File) Unwritable() string {
	path := f.realPath()
	isMount, _ := mountinfo.Mounted(path) // The file need not exist.
	switch dir := filepath.Dir(path); {
	case isReadOnly(dir):
		return "is on a read-only file system"
	case isMount:
		return "is mounted from elsewhere"
	case isImmutable(path), isImmutable(dir):
		return "is immutable"
	}
	return ""
}

// isReadOnly reports whether a directory is on a read-only file system.
// For one that does not exist, its nearest parent counts.
func isReadOnly(dir string) bool {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	if errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		return isReadOnly(filepath.Dir(dir))
	}
	return err == nil && stat.Flags&unix.ST_RDONLY != 0
}

// isImmutable reports whether chattr has made a file or a directory immutable or append-only.
func isImmutable(path string) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, 0, 0, &stat)
	return err == nil && stat.Attributes&(unix.STATX_ATTR_IMMUTABLE|unix.STATX_ATTR_APPEND) != 0
}

// BackUp keeps the file under a new name, which it returns, with other content if any is given.
// It does nothing if there is no file.
func (f *File) BackUp(content []byte) (backup string, _ error) {
	path, err := filepath.EvalSymlinks(f.path)
	if err != nil {
		return "", nil
	}
	backup = path + ".bak"
	for n := 1; ; n++ {
		err = os.Link(path, backup)
		if !errors.Is(err, fs.ErrExist) {
			break
		}
		backup = fmt.Sprintf("%s.bak.%d", path, n)
	}
	if err == nil && content != nil {
		if err = file.Replace(backup, content, 0o644); err != nil {
			err = errors.Join(err, os.Remove(backup))
		}
	}
	return backup, err
}
