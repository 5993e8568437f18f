package dockerd

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/routes/host"
)

// mendBIP turns a bip such as 10.200.0.0/24 into 10.200.0.1/24. Any other fault in the ranges is an error.
func (m *updater) mendBIP() error {
	bip := m.prefix(BIP)
	if bip.Addr().Is4() && !isHostAddress(bip) && m.Edited.Has(string(BIP)) {
		m.Edited = m.Edited.with(string(BIP), marshal(firstAddress(bip)))
		m.changed("bip becomes %s, because %s is %s", firstAddress(bip), bip.Addr(), noHostAddress)
	}
	return m.With(m.Edited).RangeFault()
}

// nextDocker0 returns the address that docker0 would have after a start with the present settings, if it is known.
func (m *updater) nextDocker0(configured []cidr.Pool) netip.Prefix {
	own, _ := m.Docker0()
	fixed := m.prefix(FixedCIDR)
	switch bip := m.With(m.Edited).prefix(BIP); {
	case bip.IsValid():
		return bip
	case m.given(Bridge) != "":
		return own
	case fixed.IsValid() && !m.Host.Version.Before("28") && !cidr.Covers(own.Masked(), fixed): // From 28, fixed-cidr places docker0.
		return firstAddress(fixed)
	case !own.IsValid() && len(configured) == 0:
		return BuiltInBIP()
	}
	return own
}

// placesDocker0 reports whether another setting ties docker0 to its subnet.
func (m *updater) placesDocker0() bool {
	return m.given(Bridge)+m.given(FixedCIDR)+m.given(DefaultGateway) != ""
}

// flawOfDocker0 says why that bridge should have another subnet, if it should, and whether it must.
func (m *updater) flawOfDocker0() (cause string, must bool, _ error) {
	_, containers := m.Docker0()
	verdict, cause, err := m.judge(m.current, ipam.Pin{Bridges: []string{host.DefaultBridge}, Fixed: append(containers, m.current.Addr())})
	dockersChoice := m.given(BIP) == "" && !m.placesDocker0()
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

// updateBIP moves docker0 off a subnet that has a flaw. If that cannot be done, and need not, it only says so.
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
	bip := firstAddress(subnet)
	switch tie := m.tieOfDocker0(bip); {
	case tie != "" && must:
		return fmt.Errorf("docker0 has to move, because %s; %s", cause, tie)
	case tie != "":
		m.Notes = append(m.Notes, fmt.Sprintf("docker0 stays, although %s; %s", cause, tie))
		return nil
	}
	m.Ranges.BIP = bip
	m.changed("bip becomes %s, because %s", bip, cause)
	old := m.current.Addr()
	for _, key := range m.Edited.Mentioning(old) {
		m.Edited = m.Edited.Readdressed(key, old, bip.Addr())
		m.changed("%s follows docker0 from %s to %s; change whatever connects to the old address", key, old, bip.Addr())
	}
	return nil
}

// tieOfDocker0 names a setting that keeps docker0 from getting another bip, if there is one, and says what to do.
func (m *updater) tieOfDocker0(bip netip.Prefix) string {
	if len(m.Flags.Values(BIP)) > 0 {
		return fmt.Sprintf("dockerd has bip as a flag and would not start with it in the file too, so make that flag --bip=%s", bip)
	}
	for _, s := range []Setting{Bridge, FixedCIDR, DefaultGateway} {
		where := m.Path + " sets"
		if len(m.Flags.Values(s)) > 0 {
			where = "dockerd has the flag"
		}
		if m.given(s) != "" {
			return fmt.Sprintf("%s %q, which does not go with a new bip; remove it, and run this again", where, s)
		}
	}
	old, next := m.current.Addr(), bip.Addr()
	if arg := m.Flags.Mentioning(old); arg != "" {
		return fmt.Sprintf(
			"it would leave %s, which dockerd's flags name in %s; write %s there, or move that setting to %s, and run this again", old,
			text.Quote(arg), next, m.Path)
	}
	for _, key := range m.Edited.Mentioning(old) {
		// In these keys the address only says where dockerd itself is.
		// Any other leads to a program that may listen on the old address alone.
		if !slices.Contains([]string{"host-gateway-ip", "host-gateway-ips", "metrics-addr", "hosts", "ip"}, key) {
			return fmt.Sprintf("it would leave %s, which %s names in %s; "+
				"have whatever listens there listen on %s too, write that address in its place, and run this again",
				old, m.Path, text.Quote(key), next)
		}
	}
	return ""
}

// keepDocker0 writes down docker0's present address if no setting has it.
// Given pools, dockerd would take another address from the pools at its next start.
func (m *updater) keepDocker0() {
	isPlaced := m.Ranges.BIP.IsValid() || m.given(BIP) != "" || m.given(Bridge) != "" || len(m.Flags.Values(BIP)) > 0
	if isPlaced || !m.current.IsValid() {
		return
	}
	fixed := m.prefix(FixedCIDR)
	isOutside := fixed.IsValid() && !cidr.Covers(m.current.Masked(), fixed)
	if m.Ranges.Pools == nil && !isOutside {
		return
	}
	m.Ranges.BIP = m.current
	m.changed("bip is set to %s, so that docker0 keeps it", m.current)
	if isOutside && m.Edited.Has(string(FixedCIDR)) {
		inForce := sameOffsets(fixed, m.current)
		m.Edited = m.Edited.with(string(FixedCIDR), marshal(inForce))
		m.changed("fixed-cidr becomes %s, which is what this Docker makes of %s; from 28 it would give docker0's containers no address",
			inForce, fixed)
	}
}

// sameOffsets returns the part of an IPv4 subnet that has the host bits of a range outside it.
// Docker before 28 reads fixed-cidr so. See https://github.com/moby/moby/pull/48319.
func sameOffsets(outside, subnet netip.Prefix) netip.Prefix {
	if outside.Bits() <= subnet.Bits() || !outside.Addr().Is4() {
		return subnet.Masked()
	}
	addr := subnet.Masked().Addr().As4()
	offset := outside.Addr().As4()
	for i, mask := range net.CIDRMask(subnet.Bits(), 32) {
		addr[i] |= offset[i] &^ mask
	}
	return netip.PrefixFrom(netip.AddrFrom4(addr), outside.Bits()).Masked()
}
