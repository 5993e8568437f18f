package dockerd

import (
	"io"
	"net/netip"

	"safe-ipam/internal/daemonjson"

	"github.com/spf13/pflag"
)

// Flags is what a dockerd command line says on the settings that matter here.
type Flags struct {
	set  *pflag.FlagSet
	args []string
}

// A Setting is one of dockerd's, by its key in daemon.json.
type Setting string

// The settings that safe-ipam reads.
const (
	Authorizers    Setting = "authorization-plugins"
	BIP            Setting = "bip"
	Bridge         Setting = "bridge"
	DefaultGateway Setting = "default-gateway"
	FixedCIDR      Setting = "fixed-cidr"
	Hosts          Setting = "hosts"
	Pools          Setting = "default-address-pools"

	configFile Setting = "config-file"
	pidFile    Setting = "pidfile"
)

// Flag returns the name of the setting's flag.
func (s Setting) Flag() string {
	if s == Authorizers || s == Hosts || s == Pools {
		return string(s[:len(s)-1])
	}
	return string(s)
}

// ParseFlags reads arguments as dockerd does, and passes over those that it does not know.
func ParseFlags(args []string) Flags {
	set := pflag.NewFlagSet("dockerd", pflag.ContinueOnError)
	set.ParseErrorsAllowlist.UnknownFlags = true
	set.SetOutput(io.Discard)
	for setting, short := range map[Setting]string{
		Authorizers: "", BIP: "", Bridge: "b", DefaultGateway: "", FixedCIDR: "", Hosts: "H", Pools: "", configFile: "", pidFile: "p",
		"group": "G", "log-level": "l", "storage-driver": "s", // A value that follows these letters is no run of other flags.
	} {
		set.StringArrayP(setting.Flag(), short, nil, "")
	}
	_ = set.Parse(args) // dockerd will say what is wrong.
	return Flags{set, args}
}

// Values returns all that were given for a setting.
func (f Flags) Values(s Setting) []string {
	if f.set == nil {
		return nil
	}
	return f.set.Lookup(s.Flag()).Value.(pflag.SliceValue).GetSlice()
}

// Mentioning returns an argument that holds an address, if any does.
func (f Flags) Mentioning(addr netip.Addr) string {
	for _, arg := range f.args {
		if daemonjson.Mentions(arg, addr) {
			return arg
		}
	}
	return ""
}

func last(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[len(values)-1]
}
