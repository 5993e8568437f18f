package install

import (
	"crypto/rand"
	"crypto/sha256"
	_ "embed" // for the plugins' configurations
	"fmt"
	"maps"
	"os"
	"path"
	"strings"

	"safe-ipam/internal/engine"
	"safe-ipam/internal/settings"
)

var (
	//go:embed driver.json
	driverConfig []byte
	//go:embed agent.json
	agentConfig []byte
)

// IDFlag gives a plugin its id: a digest of what it was made from, a dot, and a random part.
const IDFlag = "installation"

// InheritedDir is where a new driver finds the state of the one that it replaces.
const InheritedDir = "/inherited"

// predecessorFile holds the id of the plugin that a new one replaces.
const predecessorFile = "/predecessor"

// FormerSocket returns, to a new driver and only once, where the one that it replaces listened.
// Alias is its own socket in the host's plugin directory.
func FormerSocket(alias string) string {
	id, err := os.ReadFile(predecessorFile)
	if err != nil || os.Remove(predecessorFile) != nil {
		return ""
	}
	return path.Join(path.Dir(alias), string(id), path.Base(alias))
}

// A part is one of the two plugins, as it should be.
type part struct {
	name     string
	settings []settings.Name
	stateful bool
	// spec lacks the settings and the state.
	spec   engine.PluginSpec
	digest string
}

func newPart(name string, names []settings.Name, binary []byte, spec engine.PluginSpec) part {
	h := sha256.New()
	_, _ = h.Write(binary)
	_, _ = fmt.Fprint(h, spec)
	spec.Files = map[string][]byte{"/safe-ipam": binary}
	return part{name: name, settings: names, spec: spec, digest: fmt.Sprintf("%.12x", h.Sum(nil))}
}

func driverPart(binary []byte) part {
	p := newPart(engine.PluginName, settings.Names(), binary, engine.PluginSpec{Config: driverConfig})
	p.stateful = true
	return p
}

// agentPart takes the engine's socket as the engine's own machine names it.
func agentPart(binary []byte, socket string) part {
	return newPart(engine.AgentName, settings.AgentNames(), binary, engine.PluginSpec{
		Config:  agentConfig,
		Sources: map[string]string{"engine": path.Dir(socket)},
		Env:     settings.Raw{"DOCKER_HOST": "unix:///run/engine/" + path.Base(socket)},
	})
}

// stashName names the plugin that holds another's settings and state while that is replaced.
func stashName(plugin string) string {
	return strings.Replace(plugin, ":", "-upgrade:", 1)
}

// idOf returns the id of a plugin that this package made.
func idOf(p engine.Plugin) string {
	for _, arg := range p.Entrypoint {
		if id, ok := strings.CutPrefix(arg, "--"+IDFlag+"="); ok {
			return id
		}
	}
	return ""
}

func (p part) isBuildOf(installed engine.Plugin) bool {
	return strings.HasPrefix(idOf(installed), p.digest+".")
}

// A cargo is what a plugin takes over from the one that it replaces.
type cargo struct {
	env   settings.Raw
	state map[string][]byte // by file name
	from  string            // the id of that one, if it was still there
}

// loaded returns the plugin with its cargo.
func (p part) loaded(c cargo) engine.PluginSpec {
	spec := p.stash(c)
	spec.Args, spec.Sources = []string{"--" + IDFlag + "=" + p.digest + "." + rand.Text()[:8]}, p.spec.Sources
	maps.Copy(spec.Env, p.spec.Env)
	maps.Copy(spec.Files, p.spec.Files)
	if spec.Config = p.spec.Config; p.stateful && c.from != "" {
		spec.Files[predecessorFile] = []byte(c.from)
	}
	return spec
}

// stash returns a plugin that has the cargo and nothing else, and so cannot be enabled.
func (p part) stash(c cargo) engine.PluginSpec {
	spec := engine.PluginSpec{Env: settings.Raw{}, Files: map[string][]byte{}}
	var env []string
	for _, name := range p.settings {
		spec.Env[name], env = c.env[name], append(env, fmt.Sprintf(`{"name": %q}`, name))
	}
	for name, content := range c.state {
		spec.Files[path.Join(InheritedDir, name)] = content
	}
	spec.Config = fmt.Appendf(nil, `{"description": "Run 'safe-ipam install' to finish an upgrade", "env": [%s]}`, strings.Join(env, ","))
	return spec
}
