package dockerd

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"safe-ipam/internal/api"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/pools"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/ranges"
	"safe-ipam/routes/host"
)

// A Host is what a daemon's ranges are judged against.
type Host struct {
	Advisor api.Advisor
	// Addresses show Docker's networks too, since dockerd may be down.
	Addresses  []host.Address
	Networks   docker.Networks
	SwarmPools []netip.Prefix
	// Version is dockerd's, if that is known.
	Version Version
	// NamesDockerRange reports whether a reference does. It is called only if that matters.
	NamesDockerRange func() bool
	// Steered says that an agent will steer Docker.
	Steered bool
	// Written holds the pools that protect has written, and Rechoose says that those are to follow POOLS.
	Written  []settings.Pool
	Rechoose bool
}

// Docker0 returns that bridge's address, if it has one, and those of its containers.
func (h Host) Docker0() (own netip.Prefix, containers []netip.Addr) {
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
	// Ranges holds those that it sets anew.
	Ranges Ranges
	// Changes says what differs from the file and why, Effects what the workloads will notice of that, and Notes what else there is to know.
	Changes, Effects, Notes []string
	// Refusal says why no range is free, if none is.
	Refusal string
	// Unusable says why dockerd could make no network from the new pools just now, if it could not.
	Unusable string
	// PendingBIP is what the result gives docker0, if that has another address now.
	PendingBIP netip.Prefix
}

type updater struct {
	Daemon
	Host
	Update
	site    pools.Site
	current netip.Prefix // docker0's address at the next start, if that is known
	// leaves says that Docker is to leave its usual range, because the host lives there.
	leaves bool
}

// SafeRanges keeps the ranges that are safe, and replaces those that collide or are missing. A second run changes nothing.
func (d Daemon) SafeRanges(h Host) (Update, error) {
	space, err := h.Advisor.Space()
	if api.CodeOf(err) == api.BadSetting {
		return Update{Refusal: err.Error()}, nil
	} else if err != nil {
		return Update{}, err
	}
	space.Networks = append(space.Networks, h.Networks.Prefixes()...)
	m := &updater{Daemon: d, Host: h, site: pools.Site{Space: space, Avoid: h.SwarmPools, Steered: h.Steered}}
	for _, source := range space.Skipped {
		m.Notes = append(m.Notes, "could not read "+source)
	}
	for _, problem := range space.BadFiles {
		m.Notes = append(m.Notes, "a file cannot be used as it is now: "+problem)
	}
	if len(space.Uplinks) == 0 {
		m.Notes = append(m.Notes, "this host has no uplink yet, so its LAN cannot be avoided; run this again once it has a default route")
	}
	m.current, _ = h.Docker0()
	if bip := d.given(BIP); bip != "" {
		if m.current, err = netip.ParsePrefix(bip); err != nil || !m.current.Addr().Is4() {
			return Update{}, fmt.Errorf("bip %s is not an IPv4 address with a prefix length; write it like 10.80.0.1/24, or remove it", text.Quote(bip))
		}
	}
	configured, err := d.Pools()
	if err != nil {
		return Update{}, err
	}
	if len(configured) == 0 && !m.current.IsValid() && m.fitsBuiltInBIP() {
		m.current = BuiltInBIP()
	}
	m.decideOnLeaving(configured)
	if err = m.updateBIP(); err == nil && m.Refusal == "" {
		err = m.updatePools(configured)
	}
	if err != nil || m.Refusal != "" {
		return m.Update, err
	}
	// With no bip, dockerd takes docker0's subnet from the pools at its next start.
	if m.Ranges.Pools != nil && !m.Ranges.BIP.IsValid() && m.current.IsValid() && !d.Has(BIP) && m.given(Bridge) == "" {
		m.Ranges.BIP = m.current
		m.changed("bip is set to %s, so that docker0 keeps it", m.current)
	}
	if now, _ := h.Docker0(); now.IsValid() && now != cmp.Or(m.Ranges.BIP, m.current) {
		m.PendingBIP = cmp.Or(m.Ranges.BIP, m.current)
	}
	m.Content, err = m.File.Merge(m.Ranges)
	return m.Update, err
}

// Choose returns the ranges for a dockerd that has no settings of its own.
func Choose(h Host) (Update, error) {
	return Daemon{Config: Config{File: &File{}}}.SafeRanges(h)
}

func (m *updater) changed(format string, args ...any) {
	m.Changes = append(m.Changes, fmt.Sprintf(format, args...))
}

// decideOnLeaving has Docker leave the usual range of a host that lives there, unless something relies on that range.
func (m *updater) decideOnLeaving(configured []settings.Pool) {
	choosesPools := len(configured) == 0 || m.Rechoose
	if !choosesPools || !m.site.LivesInDockerRange() {
		return
	}
	if m.MentionsDocker0() || m.NamesDockerRange() {
		m.site.Stay = host.DockerRange()
	} else {
		m.leaves = true
	}
}

// fitsBuiltInBIP reports whether the settings go with docker0's usual subnet.
func (m *updater) fitsBuiltInBIP() bool {
	fixed, err := netip.ParsePrefix(m.given(FixedCIDR))
	return m.given(Bridge) == "" && (err != nil || ranges.Covers(BuiltInBIP().Masked(), fixed))
}

// placesDocker0 reports whether another setting ties docker0 to its subnet.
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

// flawOfDocker0 says why that bridge should have another subnet, if it should, and whether it must.
func (m *updater) flawOfDocker0() (cause string, must bool, _ error) {
	_, containers := m.Docker0()
	verdict, cause, err := m.judge(m.current, api.Pin{Bridges: []string{host.DefaultBridge}, Fixed: append(containers, m.current.Addr())})
	dockersChoice := !m.Has(BIP) && !m.placesDocker0()
	switch {
	case err != nil || !verdict.Accepted:
		return cause, true, err
	case verdict.Public, verdict.Captured && m.site.CanGiveRoom():
		return cause, false, nil
	case verdict.Presumed && dockersChoice && host.LowerLANRange().Overlaps(m.current):
		return cause, false, nil
	case m.opensPorts(m.current):
		return m.site.Firewall.Objection(), false, nil
	case m.leaves && dockersChoice && host.DockerRange().Overlaps(m.current):
		return "this host itself lives in " + host.DockerRange().String(), false, nil
	}
	return "", false, nil
}

// opensPorts reports whether the firewall lets outsiders through to a range, which nobody has asked for.
func (m *updater) opensPorts(p netip.Prefix) bool {
	return m.isUnaskedBenchmark(p) && m.site.Firewall.SinglesOut != ""
}

func (m *updater) isUnaskedBenchmark(p netip.Prefix) bool {
	return host.BenchmarkRange().Overlaps(p) && !(settings.Settings{Pools: m.site.Pools}).NamesBenchmarkRange()
}

// refuse says that no range is free, and how to give one.
func (m *updater) refuse() {
	searched := "POOLS"
	if m.site.UsesOwnRanges() {
		searched = "the private space that it could have"
	}
	m.Refusal = "no free IPv4 block is left for Docker: all of " + searched + " is in use, excluded, or under a route"
	if len(m.site.Routed) > 0 {
		m.Refusal += " such as " + m.site.Routed[0].String()
	}
	m.Refusal += "; name a range that your site does not use in POOLS, and add any route that covers it to IGNORE_ROUTES"
	if m.site.UsesOwnRanges() && m.site.Firewall.Objection() != "" {
		m.Refusal += "; " + ipam.AdviseBenchmarkRange(m.site.Firewall)
	}
}

func (m *updater) updateBIP() error {
	if m.given(Bridge) == "none" || len(m.Flags.Values(Bridge)) > 0 || !m.current.IsValid() {
		return nil
	}
	cause, must, err := m.flawOfDocker0()
	if err != nil || cause == "" {
		return err
	}
	site := m.site
	site.Avoid = append(slices.Clip(site.Avoid), m.current.Masked())
	if !site.LivesInDockerRange() {
		site.Stay = host.PrivateRangeOf(m.current.Masked())
	}
	subnet, found := site.Docker0()
	if !found {
		if must {
			m.refuse()
		}
		return nil
	}
	bip := netip.PrefixFrom(subnet.Addr().Next(), subnet.Bits())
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
	m.Ranges.BIP = bip
	m.changed("bip becomes %s, because %s", bip, cause)
	return m.follow()
}

// follow takes along the settings in which docker0's address only says where dockerd itself is.
// Any other leads to a program that may listen on the old address alone.
func (m *updater) follow() error {
	old, next := m.current.Addr(), m.Ranges.BIP.Addr()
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
