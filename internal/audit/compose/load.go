// Package compose judges the networks of a Compose project before it is deployed.
package compose

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/consts"
	"github.com/compose-spec/compose-go/v2/dotenv"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v4"

	"safe-ipam/internal/docker"
	"safe-ipam/internal/file"
)

// Options are those of the docker compose command that shape a project.
type Options struct {
	Files, EnvFiles  []string
	ProjectName, Dir string
}

// A Project is the networks that a Compose project would create.
type Project struct {
	Name     string
	Networks []Network

	named bool // The user has given Name. A stack's is in no file.
}

// A Network is one of them, after merging and interpolation, as Compose would ask for it.
type Network struct {
	docker.Network
	// Key names it in File.
	Key, File string
	// Written holds its subnets as text, since the file may have them wrong. It leaves out
	// those of a family that is off, which are never asked for.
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

// Load reads a project as Compose would.
func Load(ctx context.Context, opts Options) (_ *Project, err error) {
	found, err := locate(opts)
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
		// Any profile may be named later, on the command line of an 'up'.
		o.Profiles = strings.Split(strings.ReplaceAll(cmp.Or(env[consts.ComposeProfiles], "*"), " ", ""), ",")
		o.MaxNodeVisits = maxNodes
		o.ResourceLoaders = []loader.ResourceLoader{seen}
	})
	if err != nil {
		return nil, seen.blame(err)
	}
	project := convert(loaded, seen)
	project.named = opts.ProjectName != ""
	return project, nil
}

// locate finds the files and the variables, by the steps of Compose's own command line. A .env in
// the current directory can name the files, and another beside them then adds to it.
func locate(opts Options) (*cli.ProjectOptions, error) {
	if len(opts.EnvFiles) == 0 {
		opts.EnvFiles = strings.FieldsFunc(os.Getenv("COMPOSE_ENV_FILES"), func(r rune) bool { return r == ',' })
	}
	envFiles := cli.WithEnvFiles(opts.EnvFiles...)
	found, err := cli.NewProjectOptions(opts.Files, cli.WithWorkingDirectory(opts.Dir), cli.WithOsEnv,
		envFiles, readEnvFiles, cli.WithConfigFileEnv, cli.WithDefaultConfigPath, envFiles, readEnvFiles)
	if err == nil && len(found.ConfigPaths) == 0 {
		err = errors.New("no compose.yaml is in this directory or above it; give either subnets or -f FILE")
	}
	return found, err
}

// readEnvFiles is cli.WithDotEnv, with a limit on size.
func readEnvFiles(o *cli.ProjectOptions) error {
	fromFiles := types.Mapping{}
	for _, path := range o.EnvFiles {
		content, err := file.Read(path)
		if err != nil {
			return err
		}
		values, err := dotenv.ParseWithLookup(bytes.NewReader(content), o.Environment.Clone().Merge(fromFiles).Resolve)
		if err != nil {
			return fmt.Errorf("%s is not a valid env file in UTF-8: %w", path, err)
		}
		maps.Copy(fromFiles, values)
	}
	o.Environment.Merge(fromFiles)
	return nil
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
			n.Key, n.File, n.Fixed = key, seen.declaring(key), fixedAddresses(loaded.Services, key)
			n.Fixed = slices.DeleteFunc(n.Fixed, func(addr netip.Addr) bool { return !n.Enabled(addr.Is6()) })
			project.Networks = append(project.Networks, n)
		}
	}
	return project
}

func convertNetwork(config types.NetworkConfig) Network {
	n := Network{Network: docker.Network{
		Name: config.Name, Driver: config.Driver, EnableIPv4: config.EnableIPv4, EnableIPv6: config.EnableIPv6, Options: config.DriverOpts, Labels: config.Labels,
	}}
	n.IPAM.Driver, n.IPAM.Options = config.Ipam.Driver, config.Ipam.Options
	for _, pool := range config.Ipam.Config {
		if pool == nil || pool.Subnet == "" && pool.IPRange == "" {
			continue
		}
		s := Subnet{pool.Subnet, pool.IPRange, map[string]string{"the gateway": pool.Gateway}}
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

// maxNodes bounds a file once its aliases are expanded. Nine lines of nested
// aliases can stand for a billion values.
const maxNodes = 100_000

// files checks every file of a project, and notes which declares what.
//
// compose-go opens included and extended files itself. It first offers each path
// to its resource loaders, so files poses as one, and claims only what is to be
// refused.
type files struct {
	list    []projectFile
	given   int      // how many of list were named on the command line
	dirs    []string // where a relative path may lead
	refusal error
}

type projectFile struct {
	path string
	// networks says of each declared network whether it has an ipam section here.
	networks map[string]bool
}

func (fs *files) read(path string) ([]byte, error) {
	content, err := file.Read(path)
	if err != nil {
		return nil, err
	}
	f := projectFile{path: path, networks: map[string]bool{}}
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, fmt.Errorf("%s is not valid YAML in UTF-8: %w", path, err)
		}
		if budget := maxNodes; !fits(&document, &budget) {
			return nil, fmt.Errorf("%s holds more than the limit of %d values once its aliases are expanded; nest fewer of them, or split it", path, maxNodes)
		}
		var declared struct {
			Networks map[string]struct{ IPAM yaml.Node }
		}
		_ = document.Decode(&declared) // compose-go says what is wrong with its shape.
		for key, network := range declared.Networks {
			f.networks[key] = f.networks[key] || !network.IPAM.IsZero()
		}
	}
	fs.list = append(fs.list, f)
	if dir, err := filepath.Abs(filepath.Dir(path)); err == nil && !slices.Contains(fs.dirs, dir) {
		fs.dirs = append(fs.dirs, dir)
	}
	return content, nil
}

// fits walks a document, through its aliases, until the budget is spent.
func fits(node *yaml.Node, budget *int) bool {
	if *budget--; *budget < 0 || node.Alias != nil && !fits(node.Alias, budget) {
		return false
	}
	return !slices.ContainsFunc(node.Content, func(child *yaml.Node) bool { return !fits(child, budget) })
}

// Accept implements loader.ResourceLoader. It is not told what a path is relative
// to, so it checks the file in each directory of the project.
func (fs *files) Accept(path string) bool {
	if strings.Contains(path, "://") || strings.HasPrefix(path, "git@") {
		fs.refusal = fmt.Errorf("%s is remote, and check fetches nothing; check the output of 'docker compose config' instead", path)
		return true
	}
	for _, dir := range fs.dirs {
		candidate := path
		if !filepath.IsAbs(path) {
			candidate = filepath.Join(dir, path)
		}
		info, err := os.Stat(candidate)
		if err != nil || info.IsDir() || slices.ContainsFunc(fs.list, func(f projectFile) bool { return f.path == candidate }) {
			continue
		}
		if !info.Mode().IsRegular() {
			fs.refusal = fmt.Errorf("%s is not a regular file", candidate)
			return true
		}
		if _, fs.refusal = fs.read(candidate); fs.refusal != nil {
			return true
		}
	}
	return false
}

// Load implements loader.ResourceLoader.
func (fs *files) Load(context.Context, string) (string, error) { return "", fs.refusal }

// Dir implements loader.ResourceLoader.
func (*files) Dir(path string) string { return filepath.Dir(path) }

// declaring returns the file to edit for a network: the last to give it an ipam
// section, or else to name it. Included files yield to those that were given.
func (fs *files) declaring(key string) string {
	for _, needIPAM := range []bool{true, false} {
		for _, f := range slices.Backward(slices.Concat(fs.list[fs.given:], fs.list[:fs.given])) {
			if hasIPAM, declared := f.networks[key]; declared && (hasIPAM || !needIPAM) {
				return f.path
			}
		}
	}
	return fs.list[0].path
}

// blame makes sure that one of compose-go's errors names a file, on one line.
func (fs *files) blame(err error) error {
	message := strings.Join(strings.Fields(err.Error()), " ")
	var paths []string
	for _, f := range fs.list {
		if strings.Contains(message, f.path) {
			return errors.New(message)
		}
		paths = append(paths, f.path)
	}
	return fmt.Errorf("%s: %s", strings.Join(paths, " or "), message)
}
