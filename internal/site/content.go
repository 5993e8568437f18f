package site

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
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

// checkRegular refuses a pipe or a device, which may wait for ever and cannot be read again.
func checkRegular(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		return fmt.Errorf("%s is not a regular file, and so cannot be read again; save it in one", path)
	}
	return nil
}

// readText passes a file's text to parse, in UTF-8. It returns what suggests that there is more to come, if anything does.
func readText(path string, mebibytes int64, parse func(io.Reader) error) (unfinished string, _ error) {
	writerBefore := writerOf(path)
	f, err := file.Open(path, mebibytes)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return "", notExist(path)
	case errors.Is(err, os.ErrPermission):
		return "", fmt.Errorf("%w; keep it where root may read it, as in /etc/safe-ipam", err)
	case err != nil:
		return "", err
	}
	defer func() { _ = f.Close() }()

	decoded := transform.NewReader(f, unicode.BOMOverride(unicode.UTF8.NewDecoder())) // It replaces what it cannot decode.
	c := &content{path: path, decoded: decoded, blank: true}
	err = parse(c)
	switch {
	case c.err != nil:
		return "", c.err
	case c.blank:
		return "", fmt.Errorf("%s %w", path, errEmpty)
	case err != nil:
		return "", err
	case c.last != '\n' && c.last != '\r':
		unfinished = "does not end with a line break; write it again, or if it is whole, add one"
	}
	return cmp.Or(writerBefore, writerOf(path), unfinished), nil
}

// A content is a file's text, and notes what the text is like while it is read.
type content struct {
	path    string
	decoded io.Reader

	blank bool
	last  byte
	// err says why the file cannot be read to its end.
	err error
}

func (c *content) Read(p []byte) (int, error) {
	if c.err != nil {
		return 0, c.err
	}
	n, err := c.decoded.Read(p)
	if bytes.IndexByte(p[:n], 0) >= 0 {
		n = 0
		err = fmt.Errorf("%s is not text in UTF-8; if it is a spreadsheet, save it as CSV", c.path)
	}
	if n > 0 {
		c.blank = c.blank && len(bytes.TrimSpace(p[:n])) == 0
		c.last = p[n-1]
	}
	if !errors.Is(err, io.EOF) {
		c.err = err
	}
	return n, err
}

var errEmpty = errors.New("is empty; write it again")

type notExist string

func (path notExist) Error() string { return string(path) + " does not exist" }
func (notExist) Unwrap() error      { return os.ErrNotExist }

// longestPause is how long after a file's last change a program may still be writing it.
const longestPause = 10 * time.Minute

// writerOf says why a program may still be writing a file, or nothing if none is. The kernel grants a read lease only
// if nobody has the file open for writing. It tells that only to the owner or with CAP_LEASE, and not on every file system.
func writerOf(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || time.Since(info.ModTime()) > longestPause {
		return ""
	}
	f, err := os.Open(path)
	if err != nil {
		return "" // The reading names the cause.
	}
	defer func() { _ = f.Close() }() // Closing ends the lease.
	_, err = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	switch {
	case err == nil:
		return ""
	case errors.Is(err, unix.EAGAIN):
		return "a program still has it open for writing; let that finish"
	}
	return fmt.Sprintf("a program may still be writing it, which the kernel does not tell here (%v); "+
		"if it is whole, it counts %.0f minutes after its last change",
		err, longestPause.Minutes())
}
