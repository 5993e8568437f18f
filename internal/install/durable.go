package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"safe-ipam/internal/docker"
)

// dockerd syncs none of a new plugin's files, so a power cut would empty them. Hence nothing that
// holds the state is removed until the plugin that holds it next is on the disk.

// syncPlugin writes a plugin's files to the disk. Only root on dockerd's machine can, and for anyone else it does nothing.
func syncPlugin(dataRoot string, p docker.Plugin) error {
	dir := filepath.Join(dataRoot, "plugins", p.ID)
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && (entry.IsDir() || entry.Type().IsRegular()) {
			err = syncPath(path)
		}
		if errors.Is(err, fs.ErrNotExist) { // A plugin that runs may delete its own files.
			return nil
		}
		return err
	})
	if err == nil {
		err = syncPath(filepath.Dir(dir))
	}
	if err != nil {
		return fmt.Errorf("plugin %s cannot be written to the disk: %w", p.Name, err)
	}
	return nil
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// removeBackup removes a plugin's backup, once the plugin itself is on the disk.
// The run that made it may have been killed before that.
func (in *installer) removeBackup(ctx context.Context, found installation) error {
	if found.backup != nil && found.current != nil {
		if err := syncPlugin(in.info.DockerRootDir, *found.current); err != nil {
			return err
		}
	}
	return in.docker.Remove(ctx, found.backup)
}
