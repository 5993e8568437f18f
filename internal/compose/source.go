package compose

import (
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"

	"github.com/compose-spec/compose-go/v2/template"
	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v4"
)

// A Source says what a project was loaded from, for the callers who would change it.
type Source struct {
	// Options are as they were given.
	Options Options
	// Dir, Files and EnvFiles are as Compose has found them.
	Dir             string
	Files, EnvFiles []string
	// Variables holds the values that were in force for the files.
	Variables map[string]string
	// Templates holds each text of the files that has a variable, by what that has come to.
	Templates map[string]string

	loaded *types.Project
	files  *files
}

// DefaultsIn returns the variables that a text of a Compose file uses, each with its default if it has one.
func DefaultsIn(text string) map[string]string {
	defaults := map[string]string{}
	for name, variable := range template.ExtractVariables(map[string]any{"": text}, nil) {
		defaults[name] = variable.DefaultValue
	}
	return defaults
}

// A Model is a project as Compose would deploy it, with all profiles.
type Model struct {
	// Settings is a mapping in the form of a Compose file. The variables of each env_file are in the service's environment.
	Settings *yaml.Node
	// EnvFiles holds the env files of the services, and Mounted the files and folders that their containers and images get.
	EnvFiles, Mounted []string
	// Unread says which env files could not be read, and why.
	Unread []string
}

// Model reads the services' env files, which judging the networks does not need.
func (s Source) Model() (Model, error) {
	m := Model{Settings: &yaml.Node{}}
	services := s.loaded.AllServices()
	for name, service := range services {
		service.Environment = s.environmentOf(service, &m)
		service.EnvFiles = nil
		services[name] = service
		for _, volume := range service.Volumes {
			if volume.Type == types.VolumeTypeBind {
				m.Mounted = append(m.Mounted, volume.Source)
			}
		}
		if service.Build != nil && filepath.IsAbs(service.Build.Context) { // Any other is remote.
			m.Mounted = append(m.Mounted, service.Build.Context)
		}
		m.Mounted = append(m.Mounted, service.LabelFiles...)
	}
	for config := range maps.Values(s.loaded.Configs) {
		m.Mounted = append(m.Mounted, config.File)
	}
	for secret := range maps.Values(s.loaded.Secrets) {
		m.Mounted = append(m.Mounted, secret.File)
	}
	for _, list := range []*[]string{&m.Mounted, &m.EnvFiles, &m.Unread} {
		slices.Sort(*list)
		*list = slices.DeleteFunc(slices.Compact(*list), func(item string) bool { return item == "" })
	}
	return m, m.Settings.Encode(&struct {
		Networks types.Networks `yaml:"networks,omitempty"`
		Services types.Services `yaml:"services,omitempty"`
		Configs  types.Configs  `yaml:"configs,omitempty"`
		Volumes  types.Volumes  `yaml:"volumes,omitempty"`
	}{s.loaded.Networks, services, s.loaded.Configs, s.loaded.Volumes})
}

// environmentOf is compose-go's own resolution, within the limits and with the drafts.
func (s Source) environmentOf(service types.ServiceConfig, m *Model) types.MappingWithEquals {
	fromFiles := types.Mapping{}
	for _, envFile := range service.EnvFiles {
		content, err := s.files.regularContent(envFile.Path)
		if err == nil {
			m.EnvFiles = append(m.EnvFiles, envFile.Path)
			err = s.files.parseEnv(envFile.Path, content, s.Variables, fromFiles)
		}
		if err != nil && (bool(envFile.Required) || !errors.Is(err, fs.ErrNotExist)) {
			m.Unread = append(m.Unread, err.Error())
		}
	}
	return fromFiles.ToMappingWithEquals().OverrideBy(maps.Clone(service.Environment).Resolve(types.Mapping(s.Variables).Resolve))
}
