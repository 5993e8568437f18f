package compose

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/dotenv"
	"github.com/compose-spec/compose-go/v2/interpolation"
	"github.com/compose-spec/compose-go/v2/template"
	"github.com/compose-spec/compose-go/v2/tree"
	"github.com/compose-spec/compose-go/v2/types"
)

// maxText bounds all that a project's aliases and variables expand to. Eight variables
// that each repeat the last ten times stand for a hundred megabytes.
const maxText = 16 << 20

var errTooMuchText = fmt.Errorf(
	"its variables expand to more than the limit of %d MiB; have them repeat each other less, and use fewer on one line", maxText>>20)

// spend counts text against that limit, and reports whether it is within it.
func (fs *files) spend(text string) bool {
	fs.text += len(text)
	return fs.text <= maxText
}

// withDefault matches the start of a reference such as ${NAME:-default}.
var withDefault = regexp.MustCompile(`\$\{\w+:?[-+?]`)

// spendOnDefaults counts a line once for each such reference, since compose-go reads the rest of it again each time.
func (fs *files) spendOnDefaults(text string) bool {
	for line := range strings.Lines(text) {
		fs.text += len(line) * len(withDefault.FindAllStringIndex(line, -1))
	}
	return fs.text <= maxText
}

// counted returns a lookup that gives nothing once the limit is reached.
func (fs *files) counted(lookup func(string) (string, bool)) func(string) (string, bool) {
	return func(name string) (string, bool) {
		value, found := lookup(name)
		if !fs.spend(value) {
			return "", true
		}
		return value, found
	}
}

// parseEnv adds the variables of an env file to vars. The variables of outer take precedence in its values.
func (fs *files) parseEnv(path string, content []byte, outer, vars types.Mapping) error {
	if !fs.spendOnDefaults(string(content)) {
		return fmt.Errorf("%s: %w", path, errTooMuchText)
	}
	lookup := fs.counted(func(name string) (string, bool) {
		if value, found := outer[name]; found {
			return value, true
		}
		return vars.Resolve(name)
	})
	err := dotenv.ParseWithFormat(bytes.NewReader(content), path, vars, lookup, dotenv.DotEnv)
	switch {
	case fs.text > maxText:
		return fmt.Errorf("%s: %w", path, errTooMuchText)
	case err != nil:
		return fmt.Errorf("%s is not a valid env file in UTF-8: %w", path, errors.Unwrap(err))
	}
	return nil
}

// readEnvFiles is cli.WithDotEnv, within the limits.
func (fs *files) readEnvFiles(o *cli.ProjectOptions) error {
	fromFiles := types.Mapping{}
	for _, path := range o.EnvFiles {
		content, err := fs.content(path)
		if err == nil {
			err = fs.parseEnv(path, content, o.Environment, fromFiles)
		}
		if err != nil {
			return err
		}
	}
	o.Environment.Merge(fromFiles)
	isKnown := func(path string) bool { return slices.Contains(fs.envFiles, path) }
	fs.envFiles = append(slices.DeleteFunc(slices.Clone(o.EnvFiles), isKnown), fs.envFiles...)
	return nil
}

// checkEnvFile applies the limits to an env file that compose-go may be about to read for an
// include. What else is wrong with it, compose-go says.
func (fs *files) checkEnvFile(path string) error {
	info, err := os.Stat(path)
	if err != nil || info.IsDir() || path == os.DevNull {
		return nil
	}
	content, err := fs.regularContent(path)
	if err != nil && !errors.Is(err, os.ErrPermission) {
		return err
	}
	vars := types.Mapping{}
	if err := fs.parseEnv(path, content, fs.env, vars); errors.Is(err, errTooMuchText) {
		return err
	}
	fs.env.Merge(vars)
	return nil
}

// bound applies the limits to interpolation. Interpolation is also the only step at which compose-go shows
// where an include's env files are, as values that it offers for a cast.
func (fs *files) bound(options *interpolation.Options) {
	substitute := options.Substitute
	options.Substitute = func(text string, lookup template.Mapping) (string, error) {
		if !fs.spendOnDefaults(text) {
			return "", errTooMuchText
		}
		result, err := substitute(text, fs.counted(lookup))
		if fs.text > maxText {
			return "", errTooMuchText
		}
		if result != text {
			fs.templates[result] = text
		}
		return result, err
	}
	options.TypeCastMapping = maps.Clone(options.TypeCastMapping)
	for key, name := range map[string]string{"env_file": "", "env_file.[]": "", "project_directory": ".env"} {
		options.TypeCastMapping[tree.Path("include.[]."+key)] = func(value string) (any, error) {
			for _, path := range fs.candidates(filepath.Join(value, name)) {
				if err := fs.checkEnvFile(path); err != nil {
					return nil, err
				}
			}
			return value, nil
		}
	}
}
