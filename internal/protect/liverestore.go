package protect

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sethvargo/go-retry"

	"safe-ipam/internal/dockerd"
)

// A record that release 8ba3abb wrote may say that live-restore is on for the length of one restart.
// This file turns it off again.

// reloadPatience is how long dockerd may take to act on a reload.
const reloadPatience = 30 * time.Second

func (s *session) turnLiveRestoreOff(ctx context.Context) error {
	// A reload leaves alone what the file does not name, so the key goes only after that.
	if err := s.writeLiveRestore(new(false)); err != nil {
		return err
	}
	if err := s.reloadWithoutLiveRestore(ctx); errors.As(err, new(dockerd.Damage)) {
		s.lastingNotes = append(s.lastingNotes, fmt.Sprintf("live-restore stays on until Docker's next restart, since %v", err))
	} else if err != nil {
		return err
	}
	if err := s.writeLiveRestore(nil); err != nil {
		return err
	}
	return s.save(func(r *record) { r.LiveRestore = false })
}

func (s *session) writeLiveRestore(on *bool) error {
	config := dockerd.ReadConfig(s.daemon.Flags, s.daemon.Path)
	if config.FileErr != nil {
		return config.FileErr
	}
	return config.File.WithSwitch(dockerd.LiveRestore, on).Save()
}

func (s *session) reloadWithoutLiveRestore(ctx context.Context) error {
	const pause = 100 * time.Millisecond
	checkOff := func(ctx context.Context) error {
		info, err := s.engine.Info(ctx)
		if err == nil && info.LiveRestoreEnabled {
			err = fmt.Errorf("dockerd has not taken up live-restore from %s; its log has the reason", s.daemon.Path)
		}
		return retry.RetryableError(err)
	}
	if checkOff(ctx) == nil {
		return nil
	}
	if err := s.asItRuns().Reload(ctx); err != nil {
		return err
	}
	return retry.Do(ctx, retry.WithMaxDuration(reloadPatience, retry.NewConstant(pause)), checkOff)
}
