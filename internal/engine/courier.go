package engine

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/client"
)

// The name of the courier's container, and of its empty image.
const courierName = "safe-ipam-courier"

// A Courier reads a plugin's files through the Engine API, which takes neither root nor
// the engine's own machine. It is a container that is never started.
type Courier struct {
	engine *Engine
	id     string
}

// NewCourier makes the courier for a plugin. DismissCourier removes it.
func (e *Engine) NewCourier(ctx context.Context, p Plugin) (Courier, error) {
	e.DismissCourier(ctx)
	id, err := e.createCourier(ctx, p)
	if err != nil {
		err = fmt.Errorf("making a container to read the state of %s: %w", p.Name, err)
	}
	return Courier{e, id}, err
}

func (e *Engine) createCourier(ctx context.Context, p Plugin) (id string, _ error) {
	info, err := e.api.Info(ctx, client.InfoOptions{})
	if err != nil {
		return "", err
	}
	emptyArchive := bytes.NewReader(make([]byte, 1024))
	progress, err := e.api.ImageImport(ctx, client.ImageImportSource{Source: emptyArchive, SourceName: "-"}, courierName, client.ImageImportOptions{})
	if err != nil {
		return "", err
	}
	_, err = io.Copy(io.Discard, progress)
	if err := errors.Join(err, progress.Close()); err != nil {
		return "", err
	}
	created, err := e.api.ContainerCreate(ctx, client.ContainerCreateOptions{
		Name:   courierName,
		Config: &container.Config{Image: courierName, Cmd: []string{"none"}},
		HostConfig: &container.HostConfig{NetworkMode: "none", Mounts: []mount.Mount{{
			Type: mount.TypeBind, Source: path.Join(info.Info.DockerRootDir, "plugins", p.ID), Target: "/plugin",
			BindOptions: &mount.BindOptions{NonRecursive: true},
		}}},
	})
	return created.ID, err
}

// DismissCourier removes the courier, or what an interrupted run has left of one.
func (e *Engine) DismissCourier(ctx context.Context) {
	_, _ = e.api.ContainerRemove(ctx, courierName, client.ContainerRemoveOptions{Force: true})
	_, _ = e.api.ImageRemove(ctx, courierName, client.ImageRemoveOptions{})
}

// State returns, by name, the files in the plugin's propagated mount, and those that
// it lacks from one directory of the root file system.
func (c Courier) State(ctx context.Context, fallback string) (map[string][]byte, error) {
	files, err := c.read(ctx, "plugin/rootfs"+fallback, "plugin/propagated-mount")
	if err != nil {
		err = fmt.Errorf("reading the plugin's state: %w", err)
	}
	return files, err
}

// read copies the plugin whole. Asked for one path, the engine has the same answer for
// a plugin with no state as for a courier that is gone.
func (c Courier) read(ctx context.Context, dirs ...string) (map[string][]byte, error) {
	result, err := c.engine.api.CopyFromContainer(ctx, c.id, client.CopyFromContainerOptions{SourcePath: "/plugin"})
	if err != nil {
		return nil, err
	}
	defer func() { _ = result.Content.Close() }()
	files, rank, isPlugin := map[string][]byte{}, map[string]int{}, false
	for archive := tar.NewReader(result.Content); ; {
		header, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF) && isPlugin:
			return files, nil
		case errors.Is(err, io.EOF):
			return nil, errors.New("the engine's copy of its directory is empty")
		case err != nil:
			return nil, err
		}
		isPlugin = isPlugin || header.Name == "plugin/config.json"
		dir, name := path.Split(header.Name)
		if i := slices.Index(dirs, strings.TrimSuffix(dir, "/")); header.Typeflag == tar.TypeReg && i >= rank[name] {
			if files[name], err = io.ReadAll(archive); err != nil {
				return nil, err
			}
			rank[name] = i
		}
	}
}
