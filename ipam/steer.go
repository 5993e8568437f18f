package ipam

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// The built-in driver's choice cannot be made for it, or predicted: Docker 20.10 goes
// round its pools, and 29 takes the lowest block. So steer finds all that it must
// not choose. The order changed with https://github.com/moby/moby/pull/47768.

// A harm is what speaks against a block that Docker may still have as a last resort.
type harm int

// The harms, from the least.
const (
	harmless harm = iota
	keptForRestart
	inPresumedLAN
	nearUsedRange
	isRemembered
	awaitsKey
	underWholeRoute
	isCaptured
	harms
)

// String says where such a block lies, for use inside a sentence.
func (h harm) String() string {
	return [harms]string{
		keptForRestart:  "the pool that is kept free for Docker's next start",
		inPresumedLAN:   "the upper half of " + host.PresumedLANName,
		nearUsedRange:   "the neighbourhood of ranges in use",
		isRemembered:    "ranges that this host has used before",
		awaitsKey:       "the subnets that are kept for keys",
		underWholeRoute: "space under a route that covers a whole private range",
		isCaptured:      "captured space",
	}[h]
}

const (
	// fewestOpen is how many blocks stay open if there are that many, since a project may make several networks at once.
	fewestOpen = 4
	// mostOpen is how many are opened of the usual small size. A bare Docker has no more than that in all.
	mostOpen = 32
)

// A builtInSpace sorts the space of the built-in driver's pools.
type builtInSpace struct {
	pools []cidr.Pool
	// preferred holds the pools in host.DockerRange if the firewall names only that, and else all.
	preferred []cidr.Pool
	// closed is never opened, and dockerd passes over skipped by itself.
	closed, skipped *cidr.Set
	// doubtful is what only some releases of dockerd pass over.
	doubtful    *cidr.Set
	lastResorts [harms]*cidr.Set
}

func (d decider) builtInSpace(builtIn BuiltInRequest) builtInSpace {
	s := builtInSpace{closed: d.unseenByDockerd(), doubtful: d.rejected(stopsSomeDockerd)}
	for _, p := range builtIn.Pools {
		p.Size = cmp.Or(builtIn.Size, p.Size)
		if p.Size >= p.Base.Bits() {
			s.pools = append(s.pools, p)
		}
	}
	s.preferred = s.pools
	if usual := inDockerRange(s.pools); d.Firewall.OnlyDockerRange != nil && len(usual) > 0 {
		s.preferred = usual
	}
	presumed := cidr.SetOf(d.PresumedLAN()...)
	near, remembered := d.hintSets(cidr.Bases(s.pools))
	if !presumed.Empty() {
		near.Remove(host.LANRange()) // The presumed LAN is the same guess, and POOLS can lift it.
	}
	s.closed.Merge(presumed.Take(host.LowerLANRange()))
	s.closed.Merge(d.excludedFromBuiltIn(builtIn))
	if d.opensPorts() {
		s.closed.Add(host.BenchmarkRange())
	}
	s.closed.Remove(thisNetwork()) // Docker 29 ignores a route that starts there.

	skipped := slices.Concat(builtIn.Taken, d.Snapshot.Networks())
	for _, o := range slices.Concat(d.Obstacles, d.Waived) {
		if stopsEveryDockerd(o) {
			skipped = append(skipped, o.Prefix)
		}
	}
	s.skipped = cidr.SetOf(skipped...)
	s.lastResorts = [harms]*cidr.Set{
		harmless:        {},
		keptForRestart:  {},
		inPresumedLAN:   presumed,
		nearUsedRange:   near,
		isRemembered:    remembered,
		awaitsKey:       d.keys.awaitingOthers(Request{}, &d.local.subnets),
		underWholeRoute: d.wholeRoutes(),
		isCaptured:      d.deadSpace(),
	}
	if builtIn.Standing {
		d.keepForRestart(s)
		d.spareOwnPools(s)
	}
	return s
}

// keepForRestart sets aside the highest free pool that waits for dockerd's next start. A restart may be
// months away, and each network that is made meanwhile takes a whole /16, so four would leave the new pools no room.
func (d decider) keepForRestart(s builtInSpace) {
	inForce := cidr.Bases(s.pools)
	isTaken := func(pool netip.Prefix) bool {
		return s.skipped.Overlaps(pool) || s.closed.Overlaps(pool) || !cidr.Covers(host.DockerRange(), pool)
	}
	free := slices.DeleteFunc(slices.Clone(d.meta.Dockerd.Pools), isTaken)
	isAtRisk := func(next netip.Prefix) bool {
		return slices.ContainsFunc(s.pools, func(now cidr.Pool) bool { return now.Size <= next.Bits() && now.Base.Overlaps(next) })
	}
	isPending := !slices.Equal(cidr.SetOf(inForce...).Prefixes(), cidr.SetOf(d.meta.Dockerd.Pools...).Prefixes())
	hasSafeRoom := slices.ContainsFunc(free, func(next netip.Prefix) bool { return !isAtRisk(next) })
	if isPending && len(free) > 0 && !hasSafeRoom {
		s.lastResorts[keptForRestart].Add(slices.MaxFunc(free, netip.Prefix.Compare))
	}
}

func inDockerRange(pools []cidr.Pool) []cidr.Pool {
	return slices.DeleteFunc(slices.Clone(pools), func(p cidr.Pool) bool { return !cidr.Covers(host.DockerRange(), p.Base) })
}

// NeedsFirewall reports whether steering turns on the firewall's rules, and the snapshot lacks them. It does so
// only when dockerd's next networks would be outside Docker's usual range, so the slow read is mostly spared.
func (a *Allocator) NeedsFirewall(builtIn BuiltInRequest, snap *Snapshot) bool {
	return a.decider(snap).needsFirewall(builtIn)
}

func (d decider) needsFirewall(builtIn BuiltInRequest) bool {
	usual := inDockerRange(builtIn.Pools)
	switch {
	case d.Firewall.Read:
		return false
	case slices.ContainsFunc(cidr.Bases(builtIn.Pools), host.BenchmarkRange().Overlaps):
		return true
	case len(usual) == 0 || len(usual) == len(builtIn.Pools):
		return false
	}
	return !d.builtInSpace(builtIn).has(usual, max(builtIn.Blocks, fewestOpen), harmless)
}

// spareOwnPools keeps a guess from closing this driver's own blocks for good.
// dockerd rejects blocks under a standing route too.
func (d decider) spareOwnPools(s builtInSpace) {
	for _, h := range []harm{keptForRestart, nearUsedRange, isRemembered, awaitsKey, isCaptured} {
		givesWay := h == nearUsedRange || h == awaitsKey
		if givesWay || cidr.FreeBlocks(d.candidates(Request{}), 1, s.closed, s.skipped, d.wholeRoutes(), s.lastResorts[h]) == 0 {
			for _, pool := range d.Policy.Pools {
				s.lastResorts[h].Remove(pool.Base)
			}
		}
	}
}

// opensPorts reports whether a network in host.BenchmarkRange would get round the firewall, and nobody has asked for
// the range. An administrator who gives Docker no other pool has.
func (d decider) opensPorts() bool {
	elsewhere := func(pool netip.Prefix) bool { return !cidr.Covers(host.BenchmarkRange(), pool) }
	return d.Firewall.SinglesOut != "" && !d.Policy.NamesBenchmarkRange() && slices.ContainsFunc(d.builtInPools(), elsewhere)
}

// isWholeRoute reports whether an obstacle claims a whole private range, of which its owner is unlikely to
// use more than a little.
func isWholeRoute(o host.Obstacle) bool {
	return o.Kind.Ignorable() && host.CoversPrivateRange(o.Prefix)
}

func (d decider) wholeRoutes() *cidr.Set {
	routed := &cidr.Set{}
	for _, o := range d.Obstacles {
		if isWholeRoute(o) {
			routed.Add(o.Prefix)
		}
	}
	return routed
}

// deadSpace returns the captured space, with the whole routes that would beat a bridge's own.
func (d decider) deadSpace() *cidr.Set {
	dead := d.captured()
	for _, o := range d.Obstacles {
		if isWholeRoute(o) && (o.Ahead != 0 || o.Kind == host.KindIPsec) {
			dead.Add(o.Prefix)
		}
	}
	return dead
}

// unseenByDockerd returns every obstacle but the whole routes, and the container bridges, which dockerd knows.
func (d decider) unseenByDockerd() *cidr.Set {
	used := slices.Concat(d.Bulk, d.overlays().Prefixes())
	bridged := cidr.SetOf(d.Snapshot.Networks()...)
	for _, o := range d.Obstacles {
		isBridge := o.Container && o.Kind == host.KindInterface
		if !isBridge && !isWholeRoute(o) {
			used = append(used, o.Prefix)
		}
	}
	for id := range d.local.grants {
		if !bridged.Covers(id.Subnet) {
			used = append(used, id.Subnet)
		}
	}
	return cidr.SetOf(used...)
}

// An opening is the blocks that Docker is left with. It lists no more clear ones than mostOpen.
type opening struct {
	blocks *cidr.Set
	count  int
	worst  harm
}

// open adds last resorts to the clear blocks, from the least harmful, until there are as many as are wanted.
//
// Any block of a preferred pool that works comes before the other pools.
// Hiding a /24 of a VPN's million addresses is what a bare Docker does too.
// Outside the firewall's range, containers would lose what it allows, and outsiders get what it blocks.
func (s builtInSpace) open(wanted int) opening {
	o := opening{blocks: &cidr.Set{}}
	for h := harmless; h < isCaptured && o.count < wanted; h++ {
		s.openMore(&o, s.preferred, h, wanted)
	}
	for h := harmless; h < harms && o.count < wanted; h++ {
		s.openMore(&o, s.pools, h, wanted)
	}
	return o
}

// openMore adds blocks whose harm is at most the worst.
func (s builtInSpace) openMore(o *opening, pools []cidr.Pool, worst harm, wanted int) {
	avoid := append([]*cidr.Set{s.closed, s.skipped, s.doubtful, o.blocks}, s.lastResorts[worst+1:]...)
	for _, pool := range pools {
		enough := max(wanted, fewestOpen)
		if worst == harmless || pool.Size >= 24 {
			enough = max(wanted, mostOpen)
		}
		for ; o.count < enough; o.count++ {
			block, found := NextBlock(pool, avoid...)
			if !found {
				break
			}
			o.blocks.Add(block)
			o.worst = max(o.worst, worst)
		}
	}
}

// NextBlock returns the lowest free block of a pool.
// In host.LANRange it returns the highest, which is furthest from the offices.
func NextBlock(pool cidr.Pool, avoid ...*cidr.Set) (netip.Prefix, bool) {
	if cidr.Covers(host.LANRange(), pool.Base) {
		return cidr.LastFree(pool.Base, pool.Size, avoid...)
	}
	return cidr.FirstFree(netipx.RangeOfPrefix(pool.Base), pool.Size, avoid...)
}

// has reports whether some dockerd finds so many blocks in the pools that have no harm beyond the worst.
func (s builtInSpace) has(pools []cidr.Pool, blocks int, worst harm) bool {
	return cidr.FreeBlocks(pools, blocks, append([]*cidr.Set{s.closed, s.skipped}, s.lastResorts[worst+1:]...)...) == blocks
}

func (s builtInSpace) isFull() bool {
	return !s.has(s.pools, 1, harms-1)
}

// steer returns what to keep the built-in driver away from, or a refusal if no block would be left.
func (d decider) steer(builtIn BuiltInRequest) (verdict Verdict) {
	space := d.builtInSpace(builtIn)
	inner := slices.Concat(builtIn.Taken, host.Prefixes(d.Obstacles))
	switch full := space.isFull(); {
	case len(builtIn.Pools) == 0:
		return Verdict{Avoid: pieces(d.avoidBlindly(space), 0, inner)}
	case len(space.pools) == 0:
		return verdict // dockerd says what is wrong with that size.
	case full && !builtIn.Standing:
		return Verdict{Code: codes.NoBlock, Refusal: d.explainBuiltInFull(space.pools, d.PresumedLAN())}
	case full && d.docker0LacksAddress():
		return verdict // dockerd would look for a block for docker0 at its next start, with the routes still there.
	}
	wanted := max(1, builtIn.Blocks)
	if builtIn.Standing {
		wanted = fewestOpen
	}
	open := space.open(wanted)
	if open.worst != harmless {
		verdict.Warnings = []string{
			fmt.Sprintf("Docker's address pools have too few blocks that are clear of %s; 'safe-ipam doctor' says how to give it more",
				open.worst),
		}
	}
	verdict.Scarce = !space.has(space.preferred, mostOpen, harmless)

	avoid := cidr.SetOf(space.closed.Prefixes()...)
	for _, set := range space.lastResorts[inPresumedLAN+1:] {
		avoid.Merge(set)
	}
	for _, pool := range space.pools {
		blocks := avoid.Blocks(pool.Base, pool.Size)
		reserve := space.lastResorts[inPresumedLAN].Blocks(pool.Base, pool.Size)
		reserve.Merge(space.lastResorts[keptForRestart].Blocks(pool.Base, pool.Size))
		if !slices.Contains(space.preferred, pool) {
			reserve.Add(pool.Base)
		}
		if builtIn.Standing {
			keepWithin(blocks, cidr.Bases(d.Policy.Pools), avoid)
			keepWithin(reserve, cidr.Bases(d.Policy.Pools), avoid)
		}
		blocks.Subtract(open.blocks)
		reserve.Subtract(open.blocks)
		reserve.Subtract(blocks)
		verdict.Avoid = append(verdict.Avoid, pieces(blocks, pool.Size, inner)...)
		verdict.Reserve = append(verdict.Reserve, pieces(reserve, pool.Size, inner)...)
	}
	verdict.Avoid = append(verdict.Avoid, verdict.Reserve...)
	return verdict
}

// avoidBlindly is for a dockerd that does not show its pools. No guess is followed, for it might cover the whole of them.
func (d decider) avoidBlindly(space builtInSpace) *cidr.Set {
	avoid := space.closed
	routed := space.lastResorts[underWholeRoute]
	if slices.ContainsFunc(d.builtInPools(), func(pool netip.Prefix) bool { return !routed.Overlaps(pool) }) {
		avoid.Merge(routed)
	}
	return avoid.Take(netip.PrefixFrom(netip.IPv4Unspecified(), 0))
}

func (d decider) docker0LacksAddress() bool {
	exists := slices.ContainsFunc(d.Links, func(l host.Link) bool { return l.Name == host.DefaultBridge })
	return exists && !slices.ContainsFunc(d.Addresses, func(a host.Address) bool { return a.Link == host.DefaultBridge && a.Addr.Is4() })
}

// keepWithin takes from a set all that lies in the areas and is not to be kept.
func keepWithin(set *cidr.Set, areas []netip.Prefix, kept *cidr.Set) {
	for _, area := range areas {
		part := set.Take(area)
		for r := range kept.Within(area) {
			for _, p := range r.Prefixes() {
				set.Merge(part.Take(p))
			}
		}
	}
}

// excludedFromBuiltIn returns the blocks of dockerd's pools that are excluded, of the smallest
// size that either driver gives. So the routes for them follow the pools, and not the length of a list.
func (d decider) excludedFromBuiltIn(builtIn BuiltInRequest) *cidr.Set {
	bits, areas := builtIn.Size, cidr.Bases(builtIn.Pools)
	for _, p := range slices.Concat(builtIn.Pools, d.candidates(Request{})) {
		bits = max(bits, p.Size)
	}
	if len(areas) == 0 {
		// A short list is followed wherever it lies, and a long one where daemon.json has pools.
		const short = 1024
		if all := d.Policy.Excluded.Set().Blocks(netip.PrefixFrom(netip.IPv4Unspecified(), 0), 32); len(all.Prefixes()) <= short {
			return all
		}
		areas = d.builtInPools()
	}
	blocks := &cidr.Set{}
	for _, area := range areas {
		blocks.Merge(d.Policy.Excluded.Set().Blocks(area, bits))
	}
	return blocks
}

// pieces cuts a set into the ranges to list. Size is the prefix length of a block, or zero if unknown.
//
// Docker 29 loses its place in a range that has a narrower one inside, such as a network or
// a name server, and takes the rest of it for free. So no piece of several blocks has any of
// inner inside, and a short one goes block by block, for what dockerd alone may know.
func pieces(set *cidr.Set, size int, inner []netip.Prefix) (list []netip.Prefix) {
	const shortRun = 4 // bits, so 16 blocks
	around := map[netip.Prefix]bool{}
	for _, p := range inner {
		for bits := p.Bits() - 1; bits >= 0 && p.Addr().Is4() && set.Overlaps(p); bits-- {
			around[cidr.Widen(p, bits)] = true
		}
	}
	var cut func(netip.Prefix)
	cut = func(p netip.Prefix) {
		isBlock := size > 0 && p.Bits() >= size
		isShort := size > 0 && size-p.Bits() <= shortRun
		if isBlock || !isShort && !around[p] {
			list = append(list, p)
			return
		}
		cut(netip.PrefixFrom(p.Addr(), p.Bits()+1))
		cut(netip.PrefixFrom(netipx.PrefixLastIP(p), p.Bits()+1).Masked())
	}
	for _, p := range set.Prefixes() {
		cut(p)
	}
	return list
}

func (d decider) explainBuiltInFull(pools []cidr.Pool, presumed []netip.Prefix) string {
	found := slices.Concat(d.Obstacles,
		slices.DeleteFunc(slices.Clone(d.Waived), func(o host.Obstacle) bool { return !stopsEveryDockerd(o) }))
	for _, pool := range pools {
		if o, excluded := d.Policy.Excluded.Find(pool.Base); excluded {
			found = append(found, o)
		}
	}
	space := cidr.SetOf(cidr.Bases(pools)...)
	found = slices.DeleteFunc(found, func(o host.Obstacle) bool { return o.Container || !space.Overlaps(o.Prefix) })
	cause := "other networks have them all"
	if slices.ContainsFunc(presumed, space.Overlaps) {
		cause = "each is another network's, is in use, or lies in " + host.PresumedLANName
	} else if len(found) > 0 {
		widest := slices.MinFunc(found, func(o, p host.Obstacle) int { return cmp.Or(o.Prefix.Bits()-p.Prefix.Bits(), host.Compare(o, p)) })
		cause = "each is another network's, or overlaps a range in use such as " + widest.String()
	}
	return "Docker's address pools hold no safe block: " + cause +
		"; run 'sudo safe-ipam protect' to give Docker more, or remove unused networks"
}

// A BuiltInRequest is what the built-in driver is about to be asked for.
type BuiltInRequest struct {
	// Pools are dockerd's. There are none if they cannot be known.
	Pools []cidr.Pool `json:"pools,omitempty"`
	// Size is zero for each pool's own.
	Size int `json:"size,omitempty"`
	// Blocks counts the blocks that are wanted, by this create and by all under way.
	Blocks int `json:"blocks"`
	// Taken holds the subnets that it has given out.
	Taken []netip.Prefix `json:"taken,omitempty"`
	// Standing says that no create is known to be under way.
	// There is then nothing to refuse: with no safe block, all are avoided.
	Standing bool `json:"standing,omitempty"`
}
