// Package compose judges the networks of a Compose project before it is deployed.
package compose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/consts"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/text"
)

// Options are the flags of the docker compose command that shape a project.
type Options struct {
	Files, EnvFiles  []string
	ProjectName, Dir string
	// MoreFlags holds the other flags of the command, quoted for a shell. They only go into FixCommand.
	MoreFlags []string
	// Drafts holds contents to read in place of some files, which need not exist.
	Drafts map[string][]byte
}

// FixCommand returns the command that moves the pins of this project which do not fit.
func (o Options) FixCommand() string {
	words := []string{"safe-ipam check --fix --write"}
	for _, path := range o.Files {
		words = append(words, "-f", text.ShellWord(path))
	}
	for _, path := range o.EnvFiles {
		words = append(words, "--env-file", text.ShellWord(path))
	}
	if o.ProjectName != "" {
		words = append(words, "-p", text.ShellWord(o.ProjectName))
	}
	return strings.Join(append(words, o.MoreFlags...), " ")
}

// A Project is the networks that a Compose project would create.
type Project struct {
	Name     string
	Networks []Network
	// Source is empty for one that has no files.
	Source Source

	named bool // The user has given Name. A stack's is in no file.
}

// Pinned returns the subnets that it pins.
func (p *Project) Pinned() (subnets []netip.Prefix) {
	for _, n := range p.Networks {
		for _, s := range n.Written {
			if s.pinned() && s.Prefix().IsValid() {
				subnets = append(subnets, s.Prefix())
			}
		}
	}
	return subnets
}

// A Network is one of them, after merging and interpolation, as Compose would ask for it.
type Network struct {
	docker.Network
	// Key names it in File.
	Key, File string
	// Written holds its subnets as text, since the file may have them wrong. It leaves out
	// the subnets of a family that is off, which are never asked for.
	Written []Subnet
	// Fixed holds the addresses that services ask for by value.
	Fixed []netip.Addr
}

// A Subnet is an entry of a network's ipam.config, as it was written.
type Subnet struct {
	Subnet, Range string
	// Within holds its gateway and its auxiliary addresses, by what they are.
	Within map[string]string
}

// Prefix returns the subnet without host bits. It is invalid if the text is no subnet.
func (s Subnet) Prefix() netip.Prefix {
	p, _ := netip.ParsePrefix(s.Subnet)
	return p.Masked()
}

// gateway is its key in Subnet.Within.
const gateway = "the gateway"

// Load reads a project as Compose would.
func Load(ctx context.Context, opts Options) (_ *Project, err error) {
	seen := &files{services: map[string]service{}, drafts: opts.Drafts, templates: map[string]string{}}
	source := Source{Options: opts, Templates: seen.templates, files: seen}
	found, err := locate(opts, seen)
	if err != nil {
		return nil, err
	}
	dir, err := found.GetWorkingDir()
	if err != nil {
		return nil, err
	}
	// The files are read here and not by compose-go, which has no limit on their size.
	opts.Files = found.ConfigPaths
	env := found.Environment
	details := types.ConfigDetails{WorkingDir: dir, Environment: env}
	seen.dirs = []string{dir}
	seen.env = env.Clone()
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
		o.SkipResolveEnvironment = true
		o.SkipResolveLabels = true
		o.SkipConsistencyCheck = true
		// Any profile may be named later, on the command line of an 'up'.
		o.Profiles = strings.Split(strings.ReplaceAll(cmp.Or(env[consts.ComposeProfiles], "*"), " ", ""), ",")
		o.MaxNodeVisits = maxNodes
		o.ResourceLoaders = []loader.ResourceLoader{seen}
		seen.bound(o.Interpolate)
	})
	if err != nil {
		return nil, seen.blame(err)
	}
	project := convert(loaded, seen)
	source.Dir = dir
	source.Files = opts.Files
	source.EnvFiles = seen.envFiles
	source.Variables = env
	source.loaded = loaded
	project.Source = source
	project.named = opts.ProjectName != ""
	return project, nil
}

// locate finds the files and the variables, by the steps of Compose's own command line. A .env in
// the current directory can name the files, and another beside them then adds to it.
func locate(opts Options, seen *files) (*cli.ProjectOptions, error) {
	if len(opts.EnvFiles) == 0 {
		opts.EnvFiles = strings.FieldsFunc(os.Getenv("COMPOSE_ENV_FILES"), func(r rune) bool { return r == ',' })
	}
	envFiles := cli.WithEnvFiles(opts.EnvFiles...)
	found, err := cli.NewProjectOptions(opts.Files, cli.WithWorkingDirectory(opts.Dir), cli.WithOsEnv,
		envFiles, seen.readEnvFiles, cli.WithConfigFileEnv, cli.WithDefaultConfigPath, envFiles, seen.readEnvFiles)
	if err == nil && len(found.ConfigPaths) == 0 {
		err = errors.New("no compose.yaml is in this directory or above it; give either subnets or -f FILE")
	}
	return found, err
}

func convert(loaded *types.Project, seen *files) *Project {
	// Compose creates only what a service uses. A file with no service is a part of some project.
	if len(loaded.AllServices()) > 0 {
		loaded = loaded.WithoutUnnecessaryResources()
	}
	project := &Project{Name: loaded.Name}
	for _, key := range slices.Sorted(maps.Keys(loaded.Networks)) {
		if config := loaded.Networks[key]; !config.External {
			n := convertNetwork(config)
			n.Key = key
			n.File = seen.declaring(key)
			n.Fixed = fixedAddresses(loaded.Services, key)
			n.Fixed = slices.DeleteFunc(n.Fixed, func(addr netip.Addr) bool { return !n.Enabled(addr.Is6()) })
			project.Networks = append(project.Networks, n)
		}
	}
	return project
}

func convertNetwork(config types.NetworkConfig) Network {
	n := Network{Network: docker.Network{
		Name:       config.Name,
		Driver:     config.Driver,
		EnableIPv4: config.EnableIPv4,
		EnableIPv6: config.EnableIPv6,
		Options:    config.DriverOpts,
		Labels:     config.Labels,
	}}
	n.IPAM.Driver = config.Ipam.Driver
	n.IPAM.Options = config.Ipam.Options
	for _, pool := range config.Ipam.Config {
		if pool == nil || pool.Subnet == "" && pool.IPRange == "" {
			continue
		}
		s := Subnet{pool.Subnet, pool.IPRange, map[string]string{gateway: pool.Gateway}}
		for name, addr := range pool.AuxiliaryAddresses {
			s.Within["the auxiliary address "+name] = addr
		}
		if p, err := netip.ParsePrefix(s.Subnet); err != nil || n.Enabled(p.Addr().Is6()) {
			n.Written = append(n.Written, s)
		}
	}
	return n
}

func fixedAddresses(services types.Services, network string) (fixed []netip.Addr) {
	for _, service := range services {
		if attached := service.Networks[network]; attached != nil {
			for _, s := range []string{attached.Ipv4Address, attached.Ipv6Address} {
				if addr, err := netip.ParseAddr(s); err == nil {
					fixed = append(fixed, addr)
				}
			}
		}
	}
	slices.SortFunc(fixed, netip.Addr.Compare)
	return fixed
}
