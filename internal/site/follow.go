package site

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
)

// A Follower reads the files again whenever they have changed.
type Follower struct {
	// Job does the reading, a moment after a change, so that a file which is written in several goes is whole.
	*job.Job
	// stamp and digest are those of the last reading.
	stamp, digest string
}

// NewFollower returns one that has read nothing.
func NewFollower() *Follower {
	return &Follower{Job: job.New(time.Second/2, 0)}
}

// Watch kicks the job at each change, until ctx ends. It polls, because inotify
// misses a folder that is yet to be made, a link that is turned elsewhere, and NFS.
func (f *Follower) Watch(ctx context.Context, inForce func() settings.Raw) {
	var last string
	job.Poll(ctx, 2*time.Second, func() {
		if now := stamp(inForce()); now != last {
			last = now
			f.Kick()
		}
	})
}

// Read is the package's Read, and reports whether the result is news. It opens no file unless it may be. Its calls must not overlap.
func (f *Follower) Read(stored settings.Stored, last settings.Files) (_ settings.Files, news bool) {
	now := stamp(stored.InForce())
	if now == f.stamp && !(settings.Files{Digest: f.digest}).Differ(last.Digest) {
		return last, false
	}
	files := Read(stored, last)
	f.stamp, f.digest = now, files.Digest
	return files, files.Differ(last.Digest)
}

// stamp changes whenever a reading might.
func stamp(values settings.Raw) string {
	var b strings.Builder
	fmt.Fprintln(&b, roots(values))
	for _, path := range append(expand(roots(values)), settings.File) {
		var stat unix.Stat_t
		err := unix.Stat(path, &stat)
		fmt.Fprintln(&b, path, stat.Ino, stat.Size, stat.Ctim, err, writerOf(path))
	}
	return b.String()
}
