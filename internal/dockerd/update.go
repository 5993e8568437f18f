package dockerd

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/docker"
	"safe-ipam/internal/pools"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// A Host is what a dockerd's ranges are judged against.
type Host struct {
	Advisor api.Advisor
	// Addresses show Docker's networks too, since dockerd may be down.
	Addresses  []host.Address
	Networks   docker.Networks
	SwarmPools []netip.Prefix
	// Version is dockerd's, if it is known.
	Version Version
	// NamesDockerRange reports whether a reference names Docker's usual range. It is called only if the answer matters.
	NamesDockerRange func() bool
	// Steered says that an agent will steer Docker.
	Steered bool
	// Written holds the pools that protect has written, and Rechoose says that these pools are to follow POOLS.
	Written  []cidr.Pool
	Rechoose bool
}

// Docker0 returns docker0's address, if it has one, and the addresses of its containers.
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
	// Edited is the file with all changes.
	Edited *File
	// Ranges holds the ranges that the update sets anew.
	Ranges Ranges
	// Changes says what differs from the file and why, Effects what the workloads will notice of the changes, and Notes
	// what else there is to know.
	Changes, Effects, Notes []string
	// Refusal says why no range is free, if none is.
	Refusal string
	// Unusable says why dockerd could make no network from the new pools just now, if it could not.
	Unusable string
	// PendingBIP is what the result gives docker0, if docker0 has another address now.
	PendingBIP netip.Prefix
}

type updater struct {
	Daemon
	Host
	Update
	site    pools.Site
	current netip.Prefix // docker0's address at the next start, if it is known
	// leaves says that Docker is to leave its usual range, because the host lives there.
	leaves bool
}

// SafeRanges keeps the ranges that are safe, and replaces the ranges that collide or are missing.
// A second run changes nothing.
func (d Daemon) SafeRanges(h Host) (Update, error) {
	space, err := h.Advisor.Space()
	if codes.Of(err) == codes.BadSetting {
		return Update{Refusal: err.Error()}, nil
	} else if err != nil {
		return Update{}, err
	}
	space.Networks = append(space.Networks, h.Networks.Prefixes()...)
	m := &updater{
		Daemon: d,
		Host:   h,
		Update: Update{Edited: d.File},
		site:   pools.Site{Space: space, Avoid: h.SwarmPools, Steered: h.Steered},
	}
	for _, source := range space.Skipped {
		m.Notes = append(m.Notes, "could not read "+source)
	}
	for _, problem := range space.BadFiles {
		m.Notes = append(m.Notes, "a file cannot be used as it is now: "+problem)
	}
	if len(space.Uplinks) == 0 {
		m.Notes = append(m.Notes, "this host has no uplink yet, so its LAN cannot be avoided; run this again once it has a default route")
	}
	if err := m.mendBIP(); err != nil {
		return Update{}, err
	}
	configured, err := d.Pools()
	if err != nil {
		return Update{}, err
	}
	m.current = m.nextDocker0(configured)
	m.decideOnLeaving(configured)
	err = m.updateBIP()
	if err == nil && m.Refusal == "" {
		err = m.updatePools(configured)
	}
	if err != nil || m.Refusal != "" {
		return m.Update, err
	}
	m.keepDocker0()
	if now, _ := h.Docker0(); now.IsValid() && now != cmp.Or(m.Ranges.BIP, m.current) {
		m.PendingBIP = cmp.Or(m.Ranges.BIP, m.current)
	}
	if h.Version.Before("23") { // It would not start with a byte-order mark.
		m.Edited = m.Edited.withoutMark()
	}
	m.Edited = m.Edited.Merge(m.Ranges)
	return m.Update, nil
}

// Choose returns the ranges for a dockerd that has no settings of its own.
func Choose(h Host) (Update, error) {
	return Daemon{Config: Config{File: &File{}}}.SafeRanges(h)
}

func (m *updater) changed(format string, args ...any) {
	m.Changes = append(m.Changes, fmt.Sprintf(format, args...))
}

// decideOnLeaving has Docker leave the usual range of a host that lives there, unless something relies on that range.
func (m *updater) decideOnLeaving(configured []cidr.Pool) {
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

// judge returns the verdict on a range, and the cause of its flaw in a few words.
func (m *updater) judge(subnet netip.Prefix, pin ipam.Pin) (_ ipam.Verdict, cause string, _ error) {
	pin.Subnet = subnet.Masked().String()
	verdicts, err := m.Advisor.Check([]ipam.Pin{pin})
	if err != nil {
		return ipam.Verdict{}, "", err
	}
	if v := verdicts[0]; !v.Accepted && v.Code == "" {
		return v, "", errors.New(v.Refusal) // It is not about this range.
	}
	return verdicts[0], fmt.Sprintf("subnet %s %s", pin.Subnet, verdicts[0].Cause), nil
}

// opensPorts reports whether the firewall lets outsiders through to a range, which nobody has asked for.
func (m *updater) opensPorts(p netip.Prefix) bool {
	return m.isUnaskedBenchmark(p) && m.site.Firewall.SinglesOut != ""
}

func (m *updater) isUnaskedBenchmark(p netip.Prefix) bool {
	return host.BenchmarkRange().Overlaps(p) && !(ipam.Policy{Pools: m.site.Pools}).NamesBenchmarkRange()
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
