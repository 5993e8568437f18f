package daemonjson

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"safe-ipam/internal/settings"
)

const poolsKey = "default-address-pools"

// Pools returns the file's IPv4 pools.
func (f *File) Pools() ([]settings.Pool, error) {
	var pools []settings.Pool
	if f.Has(poolsKey) && json.Unmarshal(f.value(poolsKey), &pools) != nil {
		return nil, fmt.Errorf(`%s sets %q to something other than a list of pools; write each like {"base": "10.80.0.0/16", "size": 24}`, f.path, poolsKey)
	}
	return slices.DeleteFunc(pools, func(p settings.Pool) bool { return !p.Base.Addr().Is4() }), nil
}

// Merge returns the file's text with config in it. What config leaves empty stays, and so do
// IPv6 pools.
func (f *File) Merge(config Config) ([]byte, error) {
	members := f.members
	if config.Pools != nil {
		var pools []json.RawMessage
		for _, pool := range config.Pools {
			pools = append(pools, marshal(pool))
		}
		members = with(members, member{poolsKey, marshal(append(pools, ipv6Pools(f.value(poolsKey))...))})
	}
	if config.BIP.IsValid() {
		members = with(members, member{"bip", marshal(config.BIP)})
	}
	return render(members)
}

// Readdressed returns a copy in which a key has another address in its value.
func (f *File) Readdressed(key string, old, next netip.Addr) *File {
	edited := *f
	edited.members = with(f.members, member{key, addressPattern(old).ReplaceAll(f.value(key), []byte("${1}"+next.String()+"${2}"))})
	return &edited
}

// Mentioning returns the keys, other than the ranges themselves, whose values hold an address.
func (f *File) Mentioning(addr netip.Addr) (keys []string) {
	for _, m := range f.members {
		if m.name != "bip" && m.name != poolsKey && Mentions(string(f.value(m.name)), addr) && !slices.Contains(keys, m.name) {
			keys = append(keys, m.name)
		}
	}
	return keys
}

// Mentions reports whether text holds an IPv4 address, alone or with a port, and not as part of a range.
func Mentions(text string, addr netip.Addr) bool {
	return addressPattern(addr).MatchString(text)
}

func addressPattern(addr netip.Addr) *regexp.Regexp {
	return regexp.MustCompile(`(^|[^\d.])` + regexp.QuoteMeta(addr.String()) + `($|[^\d./]|/\D)`)
}

func ipv6Pools(array json.RawMessage) []json.RawMessage {
	var pools []json.RawMessage
	_ = json.Unmarshal(array, &pools) // Pools has said what is wrong.
	return slices.DeleteFunc(pools, func(raw json.RawMessage) bool {
		var pool struct{ Base netip.Prefix }
		return json.Unmarshal(raw, &pool) != nil || !pool.Base.Addr().Is6()
	})
}
