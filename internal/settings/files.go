package settings

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// The administrator's files. Package site reads them.
const (
	Dir      = "/etc/safe-ipam"
	File     = Dir + "/settings.conf"
	RangeDir = Dir + "/ranges.d"
)

// Files is what the operator's files held when each was last good.
type Files struct {
	// Digest tells one reading from another. It is empty until there has been something to read.
	Digest   string `json:"digest,omitempty"`
	Settings Raw    `json:"settings,omitempty"`
	// SettingsProblem says why the settings file cannot be used as it is now.
	SettingsProblem string      `json:"settings_problem,omitempty"`
	Ranges          []RangeFile `json:"range_files,omitempty"`
}

// Sealed returns the files with the digest of what they hold.
func (f Files) Sealed() Files {
	f.Digest = ""
	hash := sha256.New()
	_ = json.NewEncoder(hash).Encode(f) // None of its types can fail.
	f.Digest = fmt.Sprintf("%.16x", hash.Sum(nil))
	return f
}

// Differ reports whether the files are news to someone who has the files of a digest.
func (f Files) Differ(digest string) bool {
	return f.Digest != cmp.Or(digest, Files{}.Sealed().Digest)
}

// Problems says why files cannot be used as they are now.
func (f Files) Problems() []string {
	all := []string{f.SettingsProblem}
	for _, r := range f.Ranges {
		all = append(all, r.Problem)
	}
	return slices.DeleteFunc(all, func(problem string) bool { return problem == "" })
}

// Without drops the range files that the edits take off EXCLUDE_FROM. This is
// how a file of a folder is forgotten, whose deletion alone might be an accident.
func (f Files) Without(edits []Edit) Files {
	had := len(f.Ranges)
	for _, e := range edits {
		if e.Name == ExcludeFrom && e.Op == Remove {
			paths := parsePaths(e.Value)
			f.Ranges = slices.DeleteFunc(slices.Clone(f.Ranges), func(r RangeFile) bool { return r.Gone && slices.Contains(paths, r.Path) })
		}
	}
	if len(f.Ranges) == had {
		return f
	}
	return f.Sealed()
}

// Unlike returns the range files whose ranges are not the ranges that they had before, and the paths of the files
// that count no more.
func (f Files) Unlike(before Files) (changed []RangeFile, dropped []string) {
	had := map[string][]Range{}
	for _, r := range before.Ranges {
		had[r.Path] = r.Ranges
	}
	for _, r := range f.Ranges {
		if !slices.Equal(r.Ranges, had[r.Path]) {
			changed = append(changed, r)
		}
		delete(had, r.Path)
	}
	for _, r := range before.Ranges {
		if len(had[r.Path]) > 0 {
			dropped = append(dropped, r.Path)
		}
	}
	return changed, dropped
}

// A RangeFile is one of a site's lists.
type RangeFile struct {
	Path string `json:"path"`
	// Ranges are in the file's order.
	Ranges []Range `json:"ranges,omitempty"`
	// LeftOut counts its default routes, and its containers for a whole private range.
	LeftOut int `json:"left_out,omitempty"`
	// Notes say what each rule leaves out of it.
	Notes []string `json:"notes,omitempty"`
	// Problem says why it cannot be used as it is now, and Gone that it does not exist.
	Problem string `json:"problem,omitempty"`
	Gone    bool   `json:"gone,omitempty"`
}

// A Range is an entry of a range file. Its text is the range, a space and the label.
type Range struct {
	Prefix netip.Prefix
	Label  string
}

// MarshalText implements encoding.TextMarshaler.
func (r Range) MarshalText() ([]byte, error) {
	return append(append(r.Prefix.AppendTo(nil), ' '), r.Label...), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Range) UnmarshalText(text []byte) error {
	prefix, label, _ := strings.Cut(string(text), " ")
	p, err := netip.ParsePrefix(prefix)
	*r = Range{p.Masked(), label}
	return err
}
