package engine

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/moby/client"

	"safe-ipam/internal/text"
)

// A Target holds the docker command's flags that choose an engine. What is
// empty comes from the environment and the docker command's configuration.
type Target struct {
	Host, Context, ConfigDir string
}

func (t Target) options() ([]client.Opt, error) {
	home, _ := os.UserHomeDir()
	dir := cmp.Or(t.ConfigDir, os.Getenv("DOCKER_CONFIG"), filepath.Join(home, ".docker"))
	host, name := t.Host, t.Context
	if host == "" && name == "" {
		host, name = os.Getenv("DOCKER_HOST"), cmp.Or(os.Getenv("DOCKER_CONTEXT"), currentContext(dir))
	}

	tls := client.WithTLSClientConfigFromEnv()
	if host == "" && name != "" && name != "default" {
		id := fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
		var meta struct {
			Endpoints struct{ Docker struct{ Host string } }
		}
		if err := readJSON(filepath.Join(dir, "contexts", "meta", id, "meta.json"), &meta); err != nil {
			return nil, fmt.Errorf("context %s cannot be read (%w); see 'docker context ls'", text.Quote(name), err)
		}
		host = meta.Endpoints.Docker.Host
		if certs := filepath.Join(dir, "contexts", "tls", id, "docker"); existing(certs) != "" {
			tls = client.WithTLSClientConfig(existing(certs, "ca.pem"), existing(certs, "cert.pem"), existing(certs, "key.pem"))
		}
	}
	if strings.HasPrefix(host, "ssh://") {
		return nil, fmt.Errorf("%s is another machine, and safe-ipam reads the routes of this one; run it there", text.Quote(host))
	}
	return []client.Opt{tls, client.WithHost(cmp.Or(host, client.DefaultDockerHost))}, nil
}

func currentContext(dir string) string {
	var config struct{ CurrentContext string }
	_ = readJSON(filepath.Join(dir, "config.json"), &config) // The docker command goes on without it, too.
	return config.CurrentContext
}

func readJSON[T any](path string, into *T) error {
	b, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(b, into)
}

// existing joins a path, and returns "" if nothing is there.
func existing(parts ...string) string {
	path := filepath.Join(parts...)
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}
