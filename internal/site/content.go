package site

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"safe-ipam/internal/file"
)

// The limits of a file, in MiB. NetBox's JSON takes about 1 KiB for a prefix.
const (
	maxSettingsFile = 4
	maxRangeFile    = 128
)

// A content is a file's text, with every line break as \n.
type content struct {
	text string
	// unfinished says what suggests that there is more to come, if anything does.
	unfinished string
}

// readRegular is read for a file that is read again and again, and so must be no pipe.
func readRegular(path string, mebibytes int64) (content, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		return content{}, fmt.Errorf("%s is not a regular file, and so cannot be read again; save it in one", path)
	}
	return read(path, mebibytes)
}

func read(path string, mebibytes int64) (c content, _ error) {
	writing := isBeingWritten(path)
	raw, err := file.ReadUpTo(path, mebibytes)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return c, notExist(path)
	case errors.Is(err, os.ErrPermission):
		return c, fmt.Errorf("%w; keep it where root may read it, as in /etc/safe-ipam", err)
	case err != nil:
		return c, err
	}
	raw, _, _ = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), raw) // It replaces what it cannot decode.
	if bytes.IndexByte(raw, 0) >= 0 {
		return c, fmt.Errorf("%s is not text in UTF-8; if it is a spreadsheet, save it as CSV", path)
	}
	switch c.text = strings.ReplaceAll(strings.ReplaceAll(string(raw), "\r\n", "\n"), "\r", "\n"); {
	case strings.TrimSpace(c.text) == "":
		return c, fmt.Errorf("%s %w", path, errEmpty)
	case writing:
		c.unfinished = "a program still has it open for writing; let that finish"
	case !strings.HasSuffix(c.text, "\n"):
		c.unfinished = "does not end with a line break; write it again, or if it is whole, add one"
	}
	return c, nil
}

var errEmpty = errors.New("is empty; write it again")

type notExist string

func (path notExist) Error() string { return string(path) + " does not exist" }
func (notExist) Unwrap() error      { return os.ErrNotExist }

// isBeingWritten reports whether a process has a file open for writing, for then the kernel grants no read lease.
// A network file system may never grant one, so that counts only for a while after a change.
func isBeingWritten(path string) bool {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || time.Since(info.ModTime()) > 10*time.Minute {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }() // That ends the lease.
	_, err = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	return errors.Is(err, unix.EAGAIN)
}
