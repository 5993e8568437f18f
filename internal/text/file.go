package text

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// ReadFile returns the bytes of a user's file of at most 1 MiB. The path "-" is
// standard input. Errors name the file.
func ReadFile(path string) ([]byte, error) {
	const limit = 1 << 20
	f := os.Stdin
	if path != "-" {
		var err error
		if f, err = os.Open(path); err != nil {
			return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
		}
		defer func() { _ = f.Close() }()
	}
	b, err := io.ReadAll(io.LimitReader(f, limit+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	case len(b) > limit:
		return nil, fmt.Errorf("%s is larger than the limit of 1 MiB; split it, or check that it is the right file", path)
	}
	return b, nil
}
