package site

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"safe-ipam/internal/api"
	"safe-ipam/internal/job"
	"safe-ipam/internal/settings"
)

const (
	// pollInterval is how often a Loader looks for a change.
	pollInterval = 2 * time.Second
	// settleTime follows a change, so that a file which is written in several goes is whole.
	settleTime = time.Second / 2
)

// A Loader is the one way by which the files reach the driver. A driver that is a host process runs one itself.
// A managed plugin cannot see the files, so there the agent's service runs one, and so does each command
// that changes a setting.
type Loader struct {
	// Job paces the loads of whoever follows the files.
	*job.Job
	// stamp and digest are from the last reading.
	stamp, digest string
}

// NewLoader returns a loader that has read nothing.
func NewLoader() *Loader {
	return &Loader{Job: job.New(job.Pace{Settle: settleTime})}
}

// Watch kicks the job at each change, until ctx ends. It polls, because inotify
// misses a folder that is yet to be made, a link that is turned elsewhere, and NFS.
func (l *Loader) Watch(ctx context.Context, inForce func() settings.Raw) {
	var last string
	job.Poll(ctx, pollInterval, func() {
		if now := stamp(inForce()); now != last {
			last = now
			l.Kick()
		}
	})
}

// Load reads the files for a driver that has a record, and calls send if they are news to that driver.
// It returns the files that the driver then has. It opens no file unless one may have changed. Its calls must not overlap.
func (l *Loader) Load(record settings.Record, send func(api.LoadRequest) error) (settings.Files, error) {
	now := stamp(record.InForce())
	lastRead := settings.Files{Digest: l.digest}
	if now == l.stamp && !lastRead.Differ(record.Files.Digest) {
		return record.Files, nil
	}
	files := read(record)
	l.stamp = now
	l.digest = files.Digest
	if !files.Differ(record.Files.Digest) {
		return record.Files, nil
	}
	if err := send(api.LoadRequest{Files: files, Replaces: record.Files.Digest}); err != nil {
		return record.Files, err
	}
	return files, nil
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
