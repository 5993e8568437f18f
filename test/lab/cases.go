package lab

import (
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/BurntSushi/toml"
)

// A HostCase is a host, one request, and the right result.
type HostCase struct {
	Sysctl    map[string]string
	IP        []string // arguments to ip(8); each "dev NAME" is a veth that is up
	Resolvers []string
	Peers     []string // machines behind the gateway, each with a connection open
	Settings  map[string]string

	Subnet  string
	Options map[string]string
	IPv6    bool

	Want             netip.Prefix   // exactly this block
	Avoid            []netip.Prefix // any block that overlaps none of these
	Accept           bool           // the pin
	Refuse           []string       // a refusal that holds all of these
	Logged, Unlogged string
}

// Pinned reports whether the request is for a subnet by value.
func (c HostCase) Pinned() bool {
	pin, err := netip.ParsePrefix(c.Subnet)
	return err == nil && !pin.Addr().IsUnspecified()
}

// HostCases returns those of test/kernel/testdata, by name.
func HostCases(t T) (cases map[string]HostCase) {
	files, _ := filepath.Glob(filepath.Join(Root(t), "test", "kernel", "testdata", "*.toml"))
	for _, file := range files {
		meta, err := toml.DecodeFile(file, &cases)
		if err != nil || len(meta.Undecoded()) > 0 {
			t.Fatalf("%s: %v, unknown fields %v", file, err, meta.Undecoded())
		}
	}
	if len(cases) == 0 {
		t.Fatalf("no cases")
	}
	return cases
}

// Env returns the settings, as NAME=VALUE.
func (c HostCase) Env() (settings []string) {
	for name, value := range c.Settings {
		settings = append(settings, name+"="+value)
	}
	return settings
}

// Host builds the host.
func (c HostCase) Host(t T) *Host {
	h := NewHost(t)
	h.SetResolvers(c.Resolvers...)
	for name, value := range c.Sysctl {
		h.Sysctl(name, value)
	}
	if len(c.Peers) == 0 {
		h.IP(c.IP...)
		return h
	}
	router := NewHost(t)
	h.Cable("eth0", router, "lan")
	h.IP(c.IP...)
	gateway := strings.Fields(h.Run("ip", "route", "show", "default"))[2]
	router.IP("addr add " + gateway + "/24 dev lan")
	router.Echo()
	for _, peer := range c.Peers {
		router.IP("addr add " + peer + " dev lo")
		h.Dial(peer)
	}
	return h
}
