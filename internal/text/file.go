package text

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
)

// maxFileSize is the size of the largest file that is read.
const maxFileSize = 1 << 20

// ReadFile returns a file's text without a byte-order mark, and with UTF-16 turned
// into UTF-8. The path "-" is standard input. Errors name the file.
func ReadFile(path string) ([]byte, error) {
	f := os.Stdin
	if path != "-" {
		var err error
		if f, err = os.Open(path); err != nil {
			return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
		}
		defer func() { _ = f.Close() }()
	}
	b, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	case len(b) > maxFileSize:
		return nil, fmt.Errorf("%s is larger than the limit of 1 MiB; split it, or check that it is the right file", path)
	}
	if b, err = decode(b); err != nil || bytes.IndexByte(b, 0) >= 0 {
		return nil, fmt.Errorf("%s is not text in UTF-8 or UTF-16; save it as UTF-8", path)
	}
	return bytes.TrimPrefix(b, []byte("\ufeff")), nil
}

// decode recognises UTF-16 by its mark, or by the zero half of the ASCII
// character with which each of our formats begins.
func decode(b []byte) ([]byte, error) {
	var order unicode.Endianness
	switch {
	case len(b) < 2:
		return b, nil
	case b[0] == 0xff && b[1] == 0xfe, b[1] == 0:
		order = unicode.LittleEndian
	case b[0] == 0xfe && b[1] == 0xff, b[0] == 0:
		order = unicode.BigEndian
	default:
		return b, nil
	}
	return unicode.UTF16(order, unicode.IgnoreBOM).NewDecoder().Bytes(b)
}
