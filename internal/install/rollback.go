package install

import (
	"context"
	"errors"
)

// A rollback is the way from a failed upgrade back to the old driver.
type rollback int

const (
	// tooLate means that there is none which keeps every address that has been given out.
	tooLate rollback = iota
	// keepOld is for an old driver that is still there. It only has to be enabled.
	keepOld
	// recreateOld removes any new driver, and makes the old one again from its kept contents.
	recreateOld
)

// planRollback chooses the way back from wherever the attempts have stopped.
func (u *upgrade) planRollback(found installation) rollback {
	switch {
	case found.current != nil && found.current.ID == u.old.ID:
		return keepOld
	case found.current != nil && found.current.Enabled: // It may have given out addresses, which the old state lacks.
		return tooLate
	case u.kept == nil || found.backup == nil: // Without a backup, a kill between the removal and the creation would lose the state.
		return tooLate
	}
	return recreateOld
}

// rollBack has the old driver run again.
func (u *upgrade) rollBack(ctx context.Context) error {
	found, err := u.find(ctx, u.name)
	if err != nil {
		return err
	}
	u.Progress("the upgrade has failed; putting the old driver back")
	switch u.planRollback(found) {
	case tooLate:
		return errors.New("it is too late")
	case recreateOld:
		if err := u.docker.Remove(ctx, found.current); err != nil {
			return err
		}
		if found, err = u.add(ctx, withEnv(u.old.Config, u.kept.env), *u.kept, u.kept.program); err != nil {
			return err
		}
	}
	if !found.current.Enabled {
		if err := u.docker.Enable(ctx, *found.current); err != nil {
			return err
		}
	}
	_ = u.removeLeftovers(ctx, found) // The next run does so too.
	return nil
}
