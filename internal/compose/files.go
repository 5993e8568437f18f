package compose

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v4"

	"safe-ipam/internal/file"
)

const (
	// maxNodes bounds a file once its aliases are expanded. Nine lines of nested
	// aliases can stand for a billion values.
	maxNodes = 100_000
	// maxExtended bounds what services copy from the services that they extend.
	maxExtended = 5 * maxNodes
	// maxNetworks is more than a host can have bridges for, and each is compared with all the others.
	maxNetworks = 2000
)

// files checks every file of a project, and notes which declares what.
//
// compose-go opens included and extended files itself. It first offers each path
// to its resource loaders, so files poses as one, and claims only what is to be
// refused.
type files struct {
	list      []projectFile
	given     int      // how many of list were named on the command line
	dirs      []string // where a relative path may lead
	refusal   error
	envFiles  []string          // that have been read, in the order in which each overrules the files before it
	drafts    map[string][]byte // as in Options
	templates map[string]string // as in Source

	services       map[string]service // of all files, by name
	extendingFiles int                // how many of the services extend one in another file
	env            types.Mapping      // all variables that an included file may have
	text           int                // the bytes that variables and aliases have expanded to so far
}

type projectFile struct {
	path string
	// networks says of each declared network whether it has an ipam section here.
	networks map[string]bool
}

// content returns a file, or its draft.
func (fs *files) content(path string) ([]byte, error) {
	if draft, found := fs.drafts[path]; found {
		return draft, nil
	}
	return file.Read(path)
}

// regularContent is content for a file that the user has not named here, and that must not be a pipe to wait for.
func (fs *files) regularContent(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() && path != os.DevNull {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	return fs.content(path)
}

func (fs *files) read(path string) ([]byte, error) {
	content, err := fs.content(path)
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
		nodes := 0
		if !fs.fits(&document, &nodes) {
			return nil, fmt.Errorf(
				"%s holds more than the limit of %d values or %d MiB once its aliases are expanded; use fewer of them, or split it", path,
				maxNodes, maxText>>20)
		}
		var declared struct {
			Networks map[string]struct{ IPAM yaml.Node }
			Services map[string]yaml.Node
		}
		_ = document.Decode(&declared) // compose-go says what is wrong with its shape.
		// Each service that names a file copies all of it.
		if fs.given > 0 && fs.extendingFiles*nodes > 10*maxExtended || !fs.fitsExtended(declared.Services) {
			return nil, fmt.Errorf("%s has services that extend others to more than the limit of %d values; extend fewer or smaller ones",
				path, maxExtended)
		}
		if len(declared.Networks) > maxNetworks {
			return nil, fmt.Errorf("%s has more than the limit of %d networks; split the project", path, maxNetworks)
		}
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

// fits walks a document, through its aliases, until it is past a limit.
func (fs *files) fits(node *yaml.Node, nodes *int) bool {
	*nodes++
	if *nodes > maxNodes || !fs.spend(node.Value) || node.Alias != nil && !fs.fits(node.Alias, nodes) {
		return false
	}
	return !slices.ContainsFunc(node.Content, func(child *yaml.Node) bool { return !fs.fits(child, nodes) })
}

// A service is as much of one as tells its size.
type service struct {
	nodes   int
	extends string
}

// fitsExtended adds a file's services, and reports whether all that are known stay within the limit.
func (fs *files) fitsExtended(declared map[string]yaml.Node) bool {
	for name, node := range declared {
		var written struct{ Extends yaml.Node }
		var long struct{ File, Service string }
		_ = errors.Join(node.Decode(&written), written.Extends.Decode(&long)) // compose-go says what is wrong with its shape.
		if long.File != "" {
			fs.extendingFiles++
		}
		s := fs.services[name]
		if base := cmp.Or(long.Service, written.Extends.Value); base != "" && base != name {
			s.extends = base
		}
		new(files).fits(&node, &s.nodes)
		fs.services[name] = s
	}
	copied := 0
	for _, s := range fs.services {
		for steps := 0; s.extends != "" && steps < len(fs.services) && copied <= maxExtended; steps++ { // The bound on steps ends a cycle.
			s = fs.services[s.extends]
			copied += s.nodes
		}
	}
	return copied <= maxExtended
}

// candidates returns where a path may lead, since compose-go does not say what it is relative to.
func (fs *files) candidates(path string) (paths []string) {
	if filepath.IsAbs(path) {
		return []string{path}
	}
	for _, dir := range fs.dirs {
		paths = append(paths, filepath.Join(dir, path))
	}
	return paths
}

// Accept implements loader.ResourceLoader.
func (fs *files) Accept(path string) bool {
	if strings.Contains(path, "://") || strings.HasPrefix(path, "git@") {
		fs.refusal = fmt.Errorf("%s is remote, and check fetches nothing; check the output of 'docker compose config' instead", path)
		return true
	}
	for _, candidate := range fs.candidates(path) {
		info, err := os.Stat(candidate)
		if err != nil || info.IsDir() || slices.ContainsFunc(fs.list, func(f projectFile) bool { return f.path == candidate }) {
			continue
		}
		if !info.Mode().IsRegular() {
			fs.refusal = fmt.Errorf("%s is not a regular file", candidate)
			return true
		}
		if _, fs.refusal = fs.read(candidate); fs.refusal == nil {
			fs.refusal = fs.checkEnvFile(filepath.Join(filepath.Dir(candidate), ".env"))
		}
		if fs.refusal != nil {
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
// section, or else to name it. Included files yield to the files that were given.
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
