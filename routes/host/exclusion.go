package host

import (
	"fmt"
	"net/netip"
	"path/filepath"

	"safe-ipam/internal/text"
)

// An Exclusion is a range that the operator has said to be in use: an entry of EXCLUDE, or of a range file.
type Exclusion struct {
	Prefix netip.Prefix
	// File and Label are empty for EXCLUDE.
	File, Label string
}

// String names the entry, for use inside a sentence.
func (e Exclusion) String() string {
	if e.File == "" {
		return e.Prefix.String() + " in EXCLUDE"
	}
	return e.Against(netip.Prefix{})
}

// Against names the entry as what a subnet overlaps.
func (e Exclusion) Against(subnet netip.Prefix) string {
	file := text.Plain(filepath.Base(e.File))
	switch {
	case e.File == "":
		return e.Prefix.String() + ", which EXCLUDE marks as in use"
	case e.Label == "":
		return fmt.Sprintf("%s (%s)", e.Prefix, file)
	case e.Prefix == subnet:
		return fmt.Sprintf("%s (%s)", text.Quote(e.Label), file)
	}
	return fmt.Sprintf("%s (%s) at %s", text.Quote(e.Label), file, e.Prefix)
}
