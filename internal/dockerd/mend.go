package dockerd

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
)

// A Host is what a daemon's ranges are judged against.
type Host struct {
	Advisor api.Advisor
	// Occupied describes Docker's own networks, which are in the way of no pool.
	Occupied api.Pin
	// Docker0 is that bridge's address, if it has one, and Containers holds those on it.
	Docker0    netip.Prefix
	Containers []netip.Addr
}

// A Mending is a daemon.json whose ranges are safe.
type Mending struct {
	Content []byte
	// Changes says what differs from the file and why, and Notes what else there is to know.
	Changes, Notes []string
	// Refusal says why no range is free, if none is.
	Refusal string
}

type mender struct {
	Daemon
	Host
	Mending
	config  daemonjson.Config // what is to be written
	current netip.Prefix      // docker0's address at the next start, if that is known
}

// Mend keeps the ranges that are safe, and replaces those that collide or are missing. A range
// with a lesser flaw is replaced only by one without it, so a second run changes nothing.
func (d Daemon) Mend(h Host) (Mending, error) {
	m := &mender{Daemon: d, Host: h, current: h.Docker0}
	if bip := d.given(BIP); bip != "" {
		var err error
		if m.current, err = netip.ParsePrefix(bip); err != nil || !m.current.Addr().Is4() {
			return Mending{}, fmt.Errorf("bip %s is not an IPv4 address with a prefix length; write it like 10.80.0.1/24, or remove it", text.Quote(bip))
		}
	}
	pools, err := d.pools()
	if err != nil {
		return Mending{}, err
	}
	if err = m.mendBIP(pools); err == nil && m.Refusal == "" {
		err = m.mendPools(pools)
	}
	if err != nil || m.Refusal != "" {
		return m.Mending, err
	}
	// With no bip, dockerd takes docker0's subnet from the pools at the next boot.
	if m.config.Pools != nil && !m.config.BIP.IsValid() && m.current.IsValid() && !d.Has(BIP) && !m.placesDocker0() {
		m.config.BIP = m.current
		m.changed("bip is set to %s, which docker0 has now and is safe", m.current)
	}
	m.Content, err = m.File.Merge(m.config)
	return m.Mending, err
}

// BuiltInBIP returns what docker0 most likely has if nothing says otherwise.
func BuiltInBIP() netip.Prefix {
	return netip.MustParsePrefix("172.17.0.1/16")
}

func (m *mender) changed(format string, args ...any) {
	m.Changes = append(m.Changes, fmt.Sprintf(format, args...))
}

func (c Config) pools() ([]settings.Pool, error) {
	pools, err := c.File.Pools()
	for _, flag := range c.Flags.Values(Pools) {
		if base, err := netip.ParsePrefix(regexp.MustCompile(`[\d.]+/\d+`).FindString(flag)); err == nil {
			pools = append(pools, settings.NewPool(base))
		}
	}
	return pools, err
}

// given returns the value of a setting that is text.
func (c Config) given(s Setting) string {
	return last(c.Values(s))
}

// placesDocker0 reports whether another setting does bip's work. dockerd may refuse the two together.
func (m *mender) placesDocker0() bool {
	return m.given(Bridge)+m.given(FixedCIDR)+m.given(DefaultGateway) != ""
}

// judge returns the verdict on a range, and the cause of its flaw in a few words.
func (m *mender) judge(subnet netip.Prefix, pin api.Pin) (_ api.Verdict, cause string, _ error) {
	pin.Subnet = subnet.Masked().String()
	verdicts, err := m.Advisor.Check([]api.Pin{pin})
	if err != nil {
		return api.Verdict{}, "", err
	}
	if v := verdicts[0]; !v.Accepted && v.Code == "" {
		return v, "", errors.New(v.Refusal) // It is not about this range.
	}
	cause, _, _ = strings.Cut(cmp.Or(append([]string{verdicts[0].Refusal}, verdicts[0].Warnings...)...), "; ")
	return verdicts[0], cause, nil
}

// better reports whether a pick should take the place of what was judged. The zero verdict stands for nothing.
func (m *mender) better(pick, judged api.Verdict) bool {
	if !pick.Accepted && !judged.Accepted {
		m.Refusal = pick.Refusal
	}
	if !pick.Accepted || judged.Accepted && daemonjson.Flaws(pick) >= daemonjson.Flaws(judged) {
		return false
	}
	m.Notes = append(m.Notes, pick.Warnings...)
	return true
}

func (m *mender) mendBIP(pools []settings.Pool) error {
	if m.given(Bridge) == "none" || len(m.Flags.Values(Bridge)) > 0 {
		return nil
	}
	judged, cause, err := api.Verdict{}, "docker0 has no range of its own", error(nil)
	if m.current.IsValid() {
		own := api.Pin{Bridges: []string{"docker0"}, Fixed: append(slices.Clip(m.Containers), m.current.Addr())}
		if judged, cause, err = m.judge(m.current, own); err != nil || daemonjson.Flaws(judged) == 0 {
			return err
		}
	}
	bip, pick, err := daemonjson.ChooseBIP(m.Advisor, settings.Settings{Pools: pools}.Bases())
	if err != nil || !m.better(pick, judged) {
		return err
	}
	if len(m.Flags.Values(BIP)) > 0 {
		return fmt.Errorf("%s; dockerd has bip as a flag and would not start with it in the file too, so make that flag --bip=%s", cause, bip)
	}
	for _, s := range []Setting{Bridge, FixedCIDR, DefaultGateway} {
		if where := m.Path + " sets"; m.given(s) != "" {
			if len(m.Flags.Values(s)) > 0 {
				where = "dockerd has the flag"
			}
			return fmt.Errorf("%s %q, which does not go with a new bip; remove it first, or copy only %s from 'safe-ipam daemon-config'", where, s, Pools)
		}
	}
	m.config.BIP = bip
	m.changed("bip becomes %s, because %s", bip, cause)
	return m.follow()
}

// follow takes along the settings in which docker0's address only says where dockerd itself is.
// Any other leads to a program that may listen on the old address alone.
func (m *mender) follow() error {
	old, next := cmp.Or(m.current.Addr(), BuiltInBIP().Addr()), m.config.BIP.Addr()
	if arg := m.Flags.Mentioning(old); arg != "" {
		return fmt.Errorf("docker0 must leave %s, which dockerd's flags name in %s; write %s there, or move that setting to %s, and run this again", old, text.Quote(arg), next, m.Path)
	}
	for _, key := range m.File.Mentioning(old) {
		if !slices.Contains([]string{"host-gateway-ip", "host-gateway-ips", "metrics-addr", "hosts", "ip"}, key) {
			return fmt.Errorf("docker0 must leave %s, which %s names in %s; have whatever listens there listen on %s too, write that address in its place, and run this again",
				old, m.Path, text.Quote(key), next)
		}
		m.File = m.File.Readdressed(key, old, next)
		m.changed("%s follows docker0 from %s to %s; change whatever connects to the old address", key, old, next)
	}
	return nil
}

func (m *mender) mendPools(pools []settings.Pool) error {
	avoid := append(settings.Settings{Pools: pools}.Bases(), cmp.Or(m.config.BIP, m.current, BuiltInBIP()).Masked())
	next, pick, err := daemonjson.ChoosePool(m.Advisor, avoid)
	if err != nil {
		return err
	}
	if len(pools) == 0 && len(m.Flags.Values(Pools)) == 0 && m.better(pick, api.Verdict{}) {
		m.config.Pools = []settings.Pool{next}
		m.changed("%s becomes %s, in place of Docker's own ranges", Pools, next.Base)
	}
	var mended []settings.Pool
	replaced := false
	for _, pool := range pools {
		judged, cause, err := m.judge(pool.Base, m.Occupied)
		switch {
		case err != nil:
			return err
		case !m.better(pick, judged):
			mended = append(mended, pool)
			continue
		case len(m.Flags.Values(Pools)) > 0:
			return fmt.Errorf("%s; dockerd has its pools as flags and would not start with them in the file too, so make that flag --%s=%s", cause, Pools.Flag(), next)
		case !replaced:
			if pool.Size >= next.Base.Bits()+4 { // The admin's size of a network stays, if 16 of them fit.
				next.Size = pool.Size
			}
			mended, replaced = append(mended, next), true
		}
		m.changed("pool %s gives way to %s, because %s", pool.Base, next.Base, cause)
	}
	if replaced {
		m.config.Pools = mended
	}
	return nil
}
