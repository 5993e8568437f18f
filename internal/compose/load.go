// Package compose judges the networks of a Compose project before it is deployed.
package compose

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/dotenv"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"

	"safe-ipam/internal/text"
)

// Options are those of the docker compose command that shape a project.
type Options struct {
	Files, EnvFiles []string
	ProjectName     string
}

// A Project is the networks that a Compose project would create.
type Project struct {
	Name     string
	Networks []Network
}

// A Network is one of them, after merging and interpolation.
type Network struct {
	// Key names it in File, and Name in Docker.
	Key, Name, File    string
	Driver, IPAMDriver string
	Options, Labels    map[string]string
	Subnets            []Subnet
	// Fixed holds the addresses that services ask for by value.
	Fixed []netip.Addr
}

// A Subnet is an entry of a network's ipam.config, as it was written.
type Subnet struct {
	Subnet, Range string
}

// Load reads a project as Compose would.
func Load(ctx context.Context, opts Options) (_ *Project, err error) {
	dir, err := filepath.Abs(filepath.Dir(opts.Files[0]))
	if err != nil {
		return nil, err
	}
	env, err := environment(dir, opts.EnvFiles)
	if err != nil {
		return nil, err
	}
	details, seen := types.ConfigDetails{WorkingDir: dir, Environment: env}, &files{dirs: []string{dir}}
	for _, path := range opts.Files {
		content, err := seen.read(path)
		if err != nil {
			return nil, err
		}
		details.ConfigFiles = append(details.ConfigFiles, types.ConfigFile{Filename: path, Content: content})
	}
	seen.given = len(opts.Files)

	defer func() {
		if cause := recover(); cause != nil { // compose-go asserts types that a broken file need not have.
			err = fmt.Errorf("%s is not a valid Compose file: %v", strings.Join(opts.Files, " or "), cause)
		}
	}()
	loaded, err := loader.LoadWithContext(ctx, details, func(o *loader.Options) {
		if name := cmp.Or(opts.ProjectName, env["COMPOSE_PROJECT_NAME"]); name != "" {
			o.SetProjectName(loader.NormalizeProjectName(name), true)
		} else {
			o.SetProjectName(cmp.Or(loader.NormalizeProjectName(filepath.Base(dir)), "default"), false)
		}
		// Only networks matter, so a pipeline need not have the services' files.
		o.SkipResolveEnvironment, o.SkipResolveLabels, o.SkipConsistencyCheck = true, true, true
		o.Profiles = []string{"*"}
		o.MaxNodeVisits = maxNodes
		o.ResourceLoaders = []loader.ResourceLoader{seen}
	})
	if err != nil {
		return nil, seen.blame(err)
	}
	return convert(loaded, seen), nil
}

// environment returns the process's variables on top of the env files'.
func environment(dir string, paths []string) (types.Mapping, error) {
	env, fromFiles := types.NewMapping(os.Environ()), types.Mapping{}
	if len(paths) == 0 {
		path := filepath.Join(dir, ".env")
		if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
			return env, nil
		}
		paths = []string{path}
	}
	for _, path := range paths {
		content, err := text.ReadFile(path)
		if err != nil {
			return nil, err
		}
		values, err := dotenv.ParseWithLookup(bytes.NewReader(content), env.Clone().Merge(fromFiles).Resolve)
		if err != nil {
			return nil, fmt.Errorf("%s is not a valid env file in UTF-8: %w", path, err)
		}
		maps.Copy(fromFiles, values)
	}
	return env.Merge(fromFiles), nil
}

func convert(loaded *types.Project, seen *files) *Project {
	project := &Project{Name: loaded.Name}
	for _, key := range slices.Sorted(maps.Keys(loaded.Networks)) {
		config := loaded.Networks[key]
		if config.External {
			continue
		}
		n := Network{Key: key, Name: config.Name, File: seen.declaring(key), Driver: config.Driver, IPAMDriver: config.Ipam.Driver, Options: config.Ipam.Options, Labels: config.Labels}
		for _, pool := range config.Ipam.Config {
			if pool != nil && (pool.Subnet != "" || pool.IPRange != "") {
				n.Subnets = append(n.Subnets, Subnet{pool.Subnet, pool.IPRange})
			}
		}
		for _, service := range loaded.Services {
			if attached := service.Networks[key]; attached != nil {
				for _, s := range []string{attached.Ipv4Address, attached.Ipv6Address} {
					if addr, err := netip.ParseAddr(s); err == nil {
						n.Fixed = append(n.Fixed, addr)
					}
				}
			}
		}
		project.Networks = append(project.Networks, n)
	}
	return project
}
