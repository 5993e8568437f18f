package replica

import (
	"slices"
	"sync/atomic"

	"safe-ipam/internal/settings"
)

// An exclusionCache holds the last settings that With has made.
type exclusionCache struct {
	atomic.Pointer[settings.Settings]
}

// With is s.With(files), but sorts the ranges only when they have changed.
// Each audit needs them, and a long list is slow to sort.
func (r *Replica) With(s settings.Settings, files settings.Files) settings.Settings {
	last := r.exclusions.Load()
	isCurrent := last != nil && last.Files.Digest == files.Digest &&
		slices.Equal(last.Exclude, s.Exclude) && slices.Equal(last.ExcludeExcept, s.ExcludeExcept)
	if !isCurrent {
		last = new(s.With(files))
		r.exclusions.Store(last)
	}
	s.Files = last.Files
	s.Excluded = last.Excluded
	return s
}
