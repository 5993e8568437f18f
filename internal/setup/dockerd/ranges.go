package dockerd

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/state"
	"safe-ipam/routes/host"
)

// Ranges is the part of daemon.json that configures the built-in IPAM driver, which serves
// docker0 and every network that names no other.
type Ranges struct {
	BIP   netip.Prefix    `json:"bip"`
	Pools []settings.Pool `json:"default-address-pools"`
}

// Flags returns the same as dockerd's arguments.
func (r Ranges) Flags() (flags []string) {
	if r.BIP.IsValid() {
		flags = append(flags, "--bip="+r.BIP.String())
	}
	for _, pool := range r.Pools {
		flags = append(flags, "--default-address-pool="+pool.String())
	}
	return flags
}

// A Host is what a daemon's ranges are judged against.
type Host struct {
	Advisor api.Advisor
	// Addresses show Docker's networks too, since dockerd may be down.
	Addresses []host.Address
	Uplinks   []netip.Prefix
	Networks  docker.Networks
	// Room is how many networks new pools are to hold, where that takes more than one of them.
	Room int
}

// docker0 returns that bridge's address, if it has one, and those of its containers.
func (h Host) docker0() (own netip.Prefix, containers []netip.Addr) {
	for _, a := range h.Addresses {
		if a.Link == host.DefaultBridge && a.Addr.Is4() {
			own = netip.PrefixFrom(a.Addr, a.Subnet.Bits())
		}
	}
	for _, n := range h.Networks.Named("bridge") {
		for _, s := range n.Subnets {
			containers = append(containers, s.InUse...)
		}
	}
	return own, containers
}

// An Update is a daemon.json whose ranges are safe.
type Update struct {
	Content []byte
	// Changes says what differs from the file and why, and Notes what else there is to know.
	Changes, Notes []string
	// Refusal says why no range is free, if none is.
	Refusal string
	// PendingBIP is what the result gives docker0, if that has another address now.
	PendingBIP netip.Prefix
}

type updater struct {
	Daemon
	Host
	Update
	chooser
	config  Ranges       // what is to be written
	current netip.Prefix // docker0's address at the next start, if that is known
}

// SafeRanges keeps the ranges that are safe, and replaces those that collide or are missing. A range
// with a lesser flaw is replaced only by one without it, so a second run changes nothing.
func (d Daemon) SafeRanges(h Host) (Update, error) {
	chooser, err := newChooser(h)
	if err != nil {
		return Update{}, err
	}
	m := &updater{Daemon: d, Host: h, chooser: chooser}
	m.current, _ = h.docker0()
	if bip := d.given(BIP); bip != "" {
		if m.current, err = netip.ParsePrefix(bip); err != nil || !m.current.Addr().Is4() {
			return Update{}, fmt.Errorf("bip %s is not an IPv4 address with a prefix length; write it like 10.80.0.1/24, or remove it", text.Quote(bip))
		}
	}
	pools, err := d.Pools()
	if err != nil {
		return Update{}, err
	}
	if err = m.updateBIP(pools); err == nil && m.Refusal == "" {
		err = m.updatePools(pools)
	}
	if err != nil || m.Refusal != "" {
		return m.Update, err
	}
	// With no bip, dockerd takes docker0's subnet from the pools at the next boot.
	if m.config.Pools != nil && !m.config.BIP.IsValid() && m.current.IsValid() && !d.Has(BIP) && !m.placesDocker0() {
		m.config.BIP = m.current
		m.changed("bip is set to %s, which docker0 has now and is safe", m.current)
	}
	if now, _ := h.docker0(); now.IsValid() && now != cmp.Or(m.config.BIP, m.current) {
		m.PendingBIP = cmp.Or(m.config.BIP, m.current)
	}
	if networks := settings.Blocks(m.config.Pools); m.config.Pools != nil && networks < h.Room {
		m.Notes = append(m.Notes, fmt.Sprintf("POOLS has room for only %s of Docker's; if you need more, run this again with a wider --pools once they are full", text.Count(networks, "network")))
	}
	m.Content, err = m.File.Merge(m.config)
	return m.Update, err
}

// BuiltInBIP returns what docker0 most likely has if nothing says otherwise.
func BuiltInBIP() netip.Prefix {
	return netip.MustParsePrefix("172.17.0.1/16")
}

func (m *updater) changed(format string, args ...any) {
	m.Changes = append(m.Changes, fmt.Sprintf(format, args...))
}

// NextRanges returns what dockerd would take if it started now.
func (c Config) NextRanges() (next state.EngineRanges) {
	given := []Setting{BIP, FixedCIDR}
	if c.File.Has("ipv6") && string(c.File.values["ipv6"]) == "true" || slices.Contains(c.Flags.args, "--ipv6") {
		given = append(given, BIP6, FixedCIDR6)
	}
	for _, s := range given {
		if p, err := netip.ParsePrefix(c.given(s)); err == nil && cmp.Or(c.given(Bridge), host.DefaultBridge) == host.DefaultBridge {
			next.Docker0 = append(next.Docker0, p.Masked())
		}
	}
	pools, _ := c.Pools() // With bad ones it would not start at all.
	for _, pool := range pools {
		next.Pools = append(next.Pools, pool.Base.Masked())
	}
	return next
}

// Tell passes on to an advisor the next ranges of an engine's daemon, if its settings can be read.
func Tell(advisor api.Advisor, engine docker.Target) (state.EngineRanges, error) {
	d, err := Find(Search{Engine: engine})
	if unseen := d.PID == 0 && d.File.IsAbsent(); err != nil || d.FileErr != nil || unseen || engine.Elsewhere() != nil { // as from inside a container
		return state.EngineRanges{}, nil
	}
	next := d.NextRanges()
	return next, advisor.NoteEngine(next)
}

// Pools returns the IPv4 pools of the file and the flags.
func (c Config) Pools() ([]settings.Pool, error) {
	pools, err := c.File.Pools()
	for _, flag := range c.Flags.Values(Pools) {
		if base, err := netip.ParsePrefix(regexp.MustCompile(`[\d.]+/\d+`).FindString(flag)); err == nil {
			size, _ := strconv.Atoi(strings.TrimPrefix(regexp.MustCompile(`size=\d+`).FindString(flag), "size="))
			pools = append(pools, settings.Pool{Base: base, Size: size})
		}
	}
	return pools, err
}

// given returns the value of a setting that is text.
func (c Config) given(s Setting) string {
	return last(c.Values(s))
}

// placesDocker0 reports whether another setting does bip's work. dockerd may refuse the two together.
func (m *updater) placesDocker0() bool {
	return m.given(Bridge)+m.given(FixedCIDR)+m.given(DefaultGateway) != ""
}

// judge returns the verdict on a range, and the cause of its flaw in a few words.
func (m *updater) judge(subnet netip.Prefix, pin api.Pin) (_ api.Verdict, cause string, _ error) {
	pin.Subnet = subnet.Masked().String()
	verdicts, err := m.Advisor.Check([]api.Pin{pin})
	if err != nil {
		return api.Verdict{}, "", err
	}
	if v := verdicts[0]; !v.Accepted && v.Code == "" {
		return v, "", errors.New(v.Refusal) // It is not about this range.
	}
	return verdicts[0], fmt.Sprintf("subnet %s %s", pin.Subnet, verdicts[0].Cause), nil
}

// better reports whether a pick should take the place of what was judged. The zero verdict stands for nothing.
func (m *updater) better(pick, judged api.Verdict) bool {
	if !pick.Accepted && !judged.Accepted {
		m.Refusal = pick.Refusal
	}
	if !pick.Accepted || judged.Accepted && flaws(pick) >= flaws(judged) {
		return false
	}
	m.Notes = append(m.Notes, pick.Warnings...)
	return true
}

func (m *updater) updateBIP(pools []settings.Pool) error {
	if m.given(Bridge) == "none" || len(m.Flags.Values(Bridge)) > 0 {
		return nil
	}
	judged, cause, err := api.Verdict{}, "docker0 has no range of its own", error(nil)
	if m.current.IsValid() {
		_, containers := m.docker0()
		own := api.Pin{Bridges: []string{host.DefaultBridge}, Fixed: append(containers, m.current.Addr())}
		judged, cause, err = m.judge(m.current, own)
		if judged.Presumed = judged.Presumed && !m.Has(BIP) && !m.placesDocker0(); err != nil || flaws(judged) == 0 { // That is held against no pin.
			return err
		}
	}
	bip, pick, err := m.chooseBIP(settings.Bases(pools))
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
func (m *updater) follow() error {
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

func (m *updater) updatePools(pools []settings.Pool) error {
	avoid := append(settings.Bases(pools), cmp.Or(m.config.BIP, m.current, BuiltInBIP()).Masked())
	next, pick, err := m.choosePool(api.PickRequest{Avoid: avoid})
	if err != nil {
		return err
	}
	if len(pools) == 0 && len(m.Flags.Values(Pools)) == 0 && m.better(pick, api.Verdict{}) {
		m.config.Pools, err = m.fill([]settings.Pool{next}, avoid, pick)
		m.changed("%s becomes %s, in place of Docker's own ranges", Pools, text.List(settings.Bases(m.config.Pools)))
		return err
	}
	var mended []settings.Pool
	replaced, occupied := false, slices.Concat(m.Networks, docker.Bridges(m.Addresses)).Occupied()
	occupied.Bridges = append(occupied.Bridges, host.DefaultBridge)
	for _, pool := range pools {
		judged, cause, err := m.judge(pool.Base, occupied)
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
	switch {
	case replaced:
		m.config.Pools = mended
	case len(pools) == 0 || settings.HaveRoom(pools, occupied.Replaces) || !m.better(pick, api.Verdict{}):
		return nil
	case len(m.Flags.Values(Pools)) > 0:
		return fmt.Errorf("networks fill all of dockerd's pools, which it has as flags; add the flag --%s=%s", Pools.Flag(), next)
	default:
		m.config.Pools = slices.Concat(mended, []settings.Pool{next})
		m.changed("pool %s is added, because networks fill the others", next.Base)
	}
	had := len(m.config.Pools)
	if m.config.Pools, err = m.fill(m.config.Pools, avoid, pick); len(m.config.Pools) > had {
		m.changed("there is more room in %s", text.List(settings.Bases(m.config.Pools[had:])))
	}
	return err
}
