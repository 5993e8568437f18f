package docker

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/docker/cli/cli/config"
	tlscontext "github.com/docker/cli/cli/context"
	dockercontext "github.com/docker/cli/cli/context/docker"
	"github.com/docker/cli/cli/context/store"
	"github.com/docker/cli/cli/flags"
	"github.com/docker/cli/opts"
	"github.com/moby/moby/client"
	"github.com/spf13/pflag"

	"safe-ipam/internal/text"
)

// A Target chooses a dockerd as the docker command does: by its global flags,
// the environment and the current context.
//
// docker/cli's command package would do all of this, but it brings gRPC and the
// OpenTelemetry exporters, which nearly double the size of the driver.
type Target struct {
	// Flags are the docker command's. Left unparsed, they follow the environment.
	Flags *pflag.FlagSet
	// Anywhere allows a dockerd on another machine, for work that reads no routes.
	Anywhere bool
	options  *flags.ClientOptions
	socket   string // overrules all else
}

// NewTarget returns a target with no flag set.
func NewTarget() Target {
	t := Target{Flags: pflag.NewFlagSet("docker", pflag.ContinueOnError), options: flags.NewClientOptions()}
	t.options.InstallFlags(t.Flags)
	return t
}

// DefaultSocket is where dockerd listens unless it is told otherwise.
const DefaultSocket = "/var/run/docker.sock"

// At returns the target that is dockerd at this socket.
func (t Target) At(socket string) Target {
	t.socket = socket
	return t
}

// IsDefault reports whether it is this machine's usual dockerd, running or not.
func (t Target) IsDefault() bool {
	return t.Host() == "unix://"+DefaultSocket || t.Host() == "unix:///run/docker.sock"
}

// Socket returns the real path of dockerd's socket, or nothing if it has none here.
func (t Target) Socket() string {
	endpoint, _ := t.endpoint()
	path, local := strings.CutPrefix(endpoint.Host, "unix://")
	if path, err := filepath.EvalSymlinks(path); local && err == nil {
		return path
	}
	return ""
}

// Elsewhere returns an error if dockerd is on another machine.
func (t Target) Elsewhere() error {
	at, err := url.Parse(t.Host())
	if err != nil || at.Scheme != "ssh" && (at.Scheme != "tcp" || isOwn(at.Hostname())) {
		return nil
	}
	return fmt.Errorf("%s is another machine, and safe-ipam reads the routes of this one; run it there", text.Quote(t.Host()))
}

// isOwn reports whether a name leads to this host, which alone can listen there.
func isOwn(name string) bool {
	conn, err := net.ListenPacket("udp", net.JoinHostPort(name, "0"))
	return err == nil && conn.Close() == nil
}

// Host returns dockerd's address.
func (t Target) Host() string {
	endpoint, _ := t.endpoint()
	return cmp.Or(endpoint.Host, client.DefaultDockerHost)
}

// dial has Docker's own client make the connection, TLS and ssh included.
func (t Target) dial(ctx context.Context) (net.Conn, error) {
	endpoint, err := t.endpoint()
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(endpoint.Host, "ssh://") && !t.Anywhere {
		return nil, t.Elsewhere()
	}
	options, err := endpoint.ClientOpts()
	if err != nil {
		return nil, err
	}
	c, err := client.New(options...)
	if err != nil {
		return nil, err
	}
	return c.Dialer()(ctx)
}

func (t Target) endpoint() (endpoint dockercontext.Endpoint, err error) {
	if t.socket != "" {
		endpoint.Host = "unix://" + t.socket
		return endpoint, nil
	}
	o := *t.options // Several goroutines may ask.
	if o.TLSOptions != nil {
		o.TLSOptions = new(*o.TLSOptions)
	}
	o.SetDefaultOptions(t.Flags)
	host := cmp.Or(append(o.Hosts, os.Getenv(client.EnvOverrideHost))...)
	name := o.Context
	if name == "" && host == "" {
		file, _ := config.Load(o.ConfigDir) // The docker command goes on without it, too.
		name = cmp.Or(os.Getenv("DOCKER_CONTEXT"), file.CurrentContext)
	}
	if name != "" && name != "default" {
		if endpoint, err = storedEndpoint(o.ConfigDir, name); err != nil {
			err = fmt.Errorf("context %s cannot be read (%w); see 'docker context ls'", text.Quote(name), err)
		}
		return endpoint, err
	}

	endpoint.Host, err = opts.ParseHost(o.TLS, host)
	if err == nil && o.TLS {
		endpoint.SkipTLSVerify = o.TLSOptions.InsecureSkipVerify
		endpoint.TLSData, err = tlscontext.TLSDataFromFiles(o.TLSOptions.CAFile, o.TLSOptions.CertFile, o.TLSOptions.KeyFile)
	}
	return endpoint, err
}

func storedEndpoint(configDir, name string) (dockercontext.Endpoint, error) {
	contexts := store.New(filepath.Join(configDir, "contexts"),
		store.NewConfig(nil, store.EndpointTypeGetter(dockercontext.DockerEndpoint, func() any { return &dockercontext.EndpointMeta{} })))
	stored, err := contexts.GetMetadata(name)
	if err != nil {
		return dockercontext.Endpoint{}, err
	}
	meta, err := dockercontext.EndpointFromContext(stored)
	if err != nil {
		return dockercontext.Endpoint{}, err
	}
	return dockercontext.WithTLSData(contexts, name, meta)
}
