package finding

import (
	"safe-ipam/internal/api"
	"safe-ipam/ipam/codes"
)

// This file is the table. Each row has a code, a severity, an impact, a text, and the codes that it follows from.
// docs/troubleshooting.md and docs/commands.md explain the codes.

// The causes that several rows share.
var (
	gateway    = []codes.Code{codes.GatewaySwallowed}
	knownRange = []codes.Code{codes.GatewaySwallowed, codes.RouteShadowed, codes.ExcludeShadowed}
)

// A subnet that holds a default gateway. The evidence starts with the subnet, as in all rows about one.
var (
	GatewayCutsHost = Kind{codes.GatewaySwallowed, api.Error, api.Collides,
		"subnet %s contains %s, which cuts this host and its containers off from the network", nil}
	GatewayCutsContainers = Kind{codes.GatewaySwallowed, api.Error, api.CutOff,
		"subnet %s contains %s, which cuts its containers off from the network", nil}
	GatewayTakesReplies = Kind{codes.GatewaySwallowed, api.Error, api.CutOff,
		"subnet %s contains %s, and replies to its containers go to that LAN, so they reach nothing outside", nil}
	GatewaysLANOverlaps = Kind{codes.GatewaySwallowed, api.Warning, api.Collides,
		"subnet %s contains %s; traffic still gets out, but where the two subnets overlap this host reaches only one of them", nil}
	GatewayUnused = Kind{codes.GatewaySwallowed, api.Note, "",
		"subnet %s contains %s; that takes nothing from this host's way out as it is now", nil}
	Isolated = Kind{codes.NetworkIsolated, api.Error, api.Isolated,
		"subnet %s %s, so the agent has taken its address off its bridge; " +
			"its containers reach each other and nothing else, and their published ports do not work", nil}
)

// A subnet that overlaps something else.
var (
	Unusable = Kind{codes.SubnetUnusable, api.Error, api.CutOff,
		"subnet %s overlaps %s, where no network can work", nil}
	Excluded = Kind{codes.ExcludeShadowed, api.Warning, api.Collides,
		"subnet %s overlaps %s", nil}
	InsideRoute = Kind{codes.RouteShadowed, api.Warning, api.Collides,
		"subnet %s overlaps %s, so it clashes with any machine there that has an address in this subnet; " +
			"the rest of that range is not affected", gateway}
	OverlapsRoute = Kind{codes.RouteShadowed, api.Warning, api.Collides,
		"subnet %s overlaps %s, so %s can reach only one of the two", gateway}
	HidesResolver = Kind{codes.ResolverShadowed, api.Warning, api.Collides,
		"subnet %s contains %s, which %s therefore cannot reach", knownRange}
	HidesPeer = Kind{codes.PeerShadowed, api.Warning, api.Collides,
		"subnet %s hides %s, a machine outside this host with which it has %s", knownRange}
	HidesCaller = Kind{codes.PeerShadowed, api.Warning, api.Collides,
		"subnet %s hides %s, which is trying to connect to this host from outside; " +
			"the replies go to the network, where nothing has that address", knownRange}
	MayHidePeer = Kind{codes.PeerShadowed, api.Note, "",
		"subnet %s contains %s, the far end of %s; unless that was a container that has been disconnected, this host cannot reach it", nil}
	OverlapsHint = Kind{codes.HintShadowed, api.Note, "",
		"subnet %s overlaps %s", nil}
	InPresumedLAN = Kind{codes.HintShadowed, api.Note, "",
		"subnet %s lies in %s", nil}
	Public = Kind{codes.SubnetPublic, api.Warning, api.Faulty,
		"subnet %s is not private space, and %s, so its published ports may be open to outsiders", nil}
)

// A subnet whose traffic goes elsewhere. A route that it overlaps is the cause only if that very route takes the traffic.
var (
	Captured = Kind{codes.PolicyCapture, api.Error, api.CutOff,
		"policy rule %d %s before the main table can send it to the network, so replies never reach the containers", nil}
	CapturedByOverlap = Kind{codes.PolicyCapture, api.Error, api.CutOff,
		"policy rule %d %s, so replies never reach the containers", knownRange}
	CapturedByCopy = Kind{codes.PolicyCapture, api.Error, api.CutOff,
		"%s is a copy of the network's own, as some VPN clients make, and takes its traffic, so replies never reach the containers", nil}
)

// Other faults of a network.
var (
	NearlyFull = Kind{codes.NetworkNearlyFull, api.Warning, api.NearlyFull,
		"%s has %d of its %d addresses in use, and a container that finds none does not start", nil}
	Doubled = Kind{codes.AddressDoubled, api.Error, api.Faulty,
		"address %s: %s", nil}
	MoveUnfinished = Kind{codes.MoveUnfinished, api.Error, api.CutOff,
		"its move was begun and not finished, so its containers may be disconnected", nil}
	StaleReference = Kind{codes.StaleReference, api.Warning, api.HostFaulty,
		"%s, %s", nil}
)

// A Swarm's networks.
var (
	OverlayEmpty = Kind{codes.OverlayEmpty, api.Error, api.CutOff,
		"the Swarm's leader has given it no subnet, so its tasks cannot start; its IPAM driver has refused it there, or is not enabled",
		nil}
	OverlayHidesWayOut = Kind{codes.OverlayShadowed, api.Error, api.Collides,
		"subnet %s overlaps %s, so its containers on this node cannot reach what is in both", nil}
	OverlayHides = Kind{codes.OverlayShadowed, api.Warning, api.Collides,
		"subnet %s overlaps %s, so its containers on this node cannot reach what is in both", nil}
	OverlaysOverlap = Kind{codes.OverlayShadowed, api.Warning, api.Collides,
		"subnet %s overlaps that of the overlay %s, so no container can use both", nil}
)

// The outcomes of doctor --probe. The evidence starts with the connection.
var (
	ProbeRouting = Kind{codes.ProbeRouting, api.Error, api.CutOff,
		"%s fails because of routing: the host %s, not to the network", []codes.Code{
			codes.PolicyCapture, codes.GatewaySwallowed, codes.RouteShadowed,
		}}
	ProbeLink = Kind{codes.ProbeLink, api.Error, api.CutOff,
		"%s fails before it is sent: the host does not answer on the network's bridge, which is down or filters ARP", nil}
	ProbeFirewall = Kind{codes.ProbeFirewall, api.Error, api.Faulty,
		"%s is stopped by the host's firewall, which %s; use the line for your firewall, which lets in %s", nil}
)

// The host's protection, and the room in Docker's own pools.
// The summary says that a host is unprotected, so that has no impact.
var (
	Unprotected = Kind{codes.Unprotected, api.Warning, "",
		"%s; 'safe-ipam protect' ends that", nil}
	UnprotectedByOwnNetwork = Kind{codes.Unprotected, api.Warning, "",
		"Docker makes network %s by itself, so this host is not protected while that collides", codes.Collisions()}
	PoolsRejected = Kind{codes.EnginePoolsExhausted, api.Warning, api.NoRoom,
		"Docker rejects every subnet of its pools under %s, so no network can be made that has no subnet of its own", nil}
	PoolsExhausted = Kind{codes.EnginePoolsExhausted, api.Warning, api.NoRoom,
		"Docker's own address pools have no block left, so no network can be made that has neither a subnet nor the IPAM driver safe-ipam",
		nil}
	OneIPv6Subnet = Kind{codes.EnginePoolsExhausted, api.Warning, api.HostFaulty,
		"Docker %s cuts only one subnet, %s, from its IPv6 pool %s, " +
			"so a second IPv6 network fails unless it names the IPAM driver safe-ipam or pins a subnet", nil}
	PoolsGone = Kind{codes.EnginePoolsMissing, api.Warning, api.HostFaulty,
		"the address pools are gone from daemon.json; " +
			"Docker starts with its default ones, and only the agent's steering keeps those off the ranges in use", nil}
	PoolsNotSet = Kind{codes.EnginePoolsMissing, api.Note, "",
		"daemon.json has no address pools, so only the agent's steering keeps Docker off the ranges in use, and each network takes a /16",
		nil}
	LastResort = Kind{codes.LastResortBlock, api.Warning, api.LittleRoom,
		"Docker's address pools have no clear block left, so new networks get their subnets in %s", nil}
	HostConfined = Kind{codes.HostHidden, api.Warning, api.HostFaulty,
		"under %s the plugin does not see this host's routes, so only POOLS and EXCLUDE protect it", nil}
	HostElsewhere = Kind{codes.HostHidden, api.Warning, api.HostFaulty,
		"the bridges of Docker at %s are not on this host, so its networks were compared with the wrong routes", nil}
)

// The driver's installation.
var (
	PluginDisabled = Kind{codes.PluginOff, api.Error, api.DriverFails,
		"plugin %s is disabled, so %s", nil}
	PluginUnreachable = Kind{codes.PluginOff, api.Error, api.DriverFails,
		"plugin %s is enabled, but %v, so the name safe-ipam leads nowhere", nil}
	PluginMissing = Kind{codes.PluginMissing, api.Error, api.DriverFails,
		"safe-ipam is not installed and %v, so %s", nil}
	AliasFails = Kind{codes.WrongAlias, api.Error, api.DriverFails,
		"the plugin is installed as safe-ipam:latest, the one name under which --ipam-driver safe-ipam fails; " +
			"install it as safe-ipam:v1, with the same settings", nil}
	AliasWorks = Kind{codes.WrongAlias, api.Note, "",
		"the plugin is installed as safe-ipam:latest, and works; " +
			"but after a restart Docker finds the bare name safe-ipam only once it has listed its plugins, as for 'docker volume ls'", nil}
	OtherEngine = Kind{codes.OtherEngine, api.Warning, api.HostFaulty,
		"no IPAM driver of Docker at %s leads to the plugin on %s", []codes.Code{codes.WrongAlias}}
	DriverPoolsNearlyFull = Kind{codes.PoolNearlyFull, api.Warning, api.HostFaulty,
		"the %s pools are nearly full: %s of their blocks are given out and %s left; 'safe-ipam status --verbose' shows what fills them",
		nil}
)

// The driver's settings, files and state.
var (
	BadSetting = Kind{codes.BadSetting, api.Error, api.DriverFails,
		"%s; every new network is refused", nil}
	BadSettingsFile = Kind{codes.BadSettingsFile, api.Error, api.HostFaulty,
		"%s; the values that it had last still hold", nil}
	BadRangeFile = Kind{codes.BadRangeFile, api.Error, api.HostFaulty,
		"%s; none of its ranges counts", nil}
	OutdatedRangeFile = Kind{codes.BadRangeFile, api.Error, api.HostFaulty,
		"%s; it still counts with the %s that it had last", nil}
	FilesNotLoaded = Kind{codes.FilesNotLoaded, api.Warning, api.HostFaulty,
		"the driver has not been given the settings file and the range files as they are now, " +
			"since only an agent that runs on the host follows them", nil}
	BadState = Kind{codes.BadState, api.Error, api.DriverFails,
		"%s", nil}
	RecordsLost = Kind{codes.StateLost, api.Error, api.DriverFails,
		"the plugin has lost records that Docker has; a repair would make %s, the first being to %s", []codes.Code{codes.BadState}}
	OverlayLost = Kind{codes.StateLost, api.Error, api.DriverFails,
		"%s", nil}
	RecordsLeaked = Kind{codes.StateLeaked, api.Warning, api.HostFaulty,
		"the plugin holds what Docker has let go; a repair would make %s, the first being to %s", []codes.Code{codes.BadState}}
)

// The guard, and dockerd's next start.
var (
	GuardBlocks = Kind{codes.GuardInactive, api.Error, api.APIBlocked,
		"the guard is on and Docker's API is blocked: %v", nil}
	GuardPaused = Kind{codes.GuardInactive, api.Warning, api.HostFaulty,
		"an upgrade has turned the guard off and not yet on again, so networks that name no driver are not protected", nil}
	GuardAway = Kind{codes.GuardInactive, api.Warning, api.HostFaulty,
		"the guard's agent is away, so Docker's calls pass unjudged; 'systemctl status safe-ipam-agent' says why", nil}
	GuardAwayUnderWrap = Kind{codes.GuardInactive, api.Warning, api.HostFaulty,
		"the guard's agent is away, so Docker's calls pass unjudged until wrap has started it again; wrap's log says why", nil}
	GuardWaits = Kind{codes.GuardInactive, api.Warning, api.HostFaulty,
		"%s names the guard, but that waits for a restart, since %v", nil}
	GuardDropped = Kind{codes.GuardInactive, api.Warning, api.HostFaulty,
		"dockerd has the guard as a flag, but a reload has dropped it, so networks that name no driver are not protected", nil}
	GuardBypassed = Kind{codes.GuardInactive, api.Warning, api.HostFaulty,
		"%s names the guard, but calls do not pass through it, so networks that name no driver are not protected", nil}
	GuardUnsupervised = Kind{codes.GuardUnsupervised, api.Warning, api.HostFaulty,
		"the guard does not fail open, so Docker would stop if its agent hung or was gone", nil}
	GuardLapsed = Kind{codes.GuardLapsed, api.Note, "",
		"the guard was away, and Docker's calls passed unjudged, the last at %s; a network that does harm would be a finding of its own",
		[]codes.Code{codes.GuardInactive}}
	StartNeedsGuard = Kind{codes.BadDaemonConfig, api.Warning, api.HostFaulty,
		"dockerd is not running, and %s names the guard, so it does not start if the agent is disabled or gone", nil}
	StartFails = Kind{codes.BadDaemonConfig, api.Error, api.NoRestart,
		"dockerd would not start again: %s", nil}
	Docker0Taken = Kind{codes.BadDaemonConfig, api.Error, api.NoRestart,
		"dockerd would not start again: subnet %s overlaps %s, which %s gives to docker0", nil}
)

// What check finds in pins and in Compose files. Nothing of that is deployed, so nothing has an impact.
var (
	PinRefused = Kind{codes.PinRefused, api.Error, "",
		"%s", nil}
	PinDoesNotFit = Kind{codes.PinRefused, api.Error, "",
		"subnet %s %s", nil}
	PinTaken = Kind{codes.PinRefused, api.Error, "",
		"subnet %s is taken: %s in the way, only by Docker's own choice, and can be moved while the containers run", nil}
	PinRisky = Kind{codes.PinRisky, api.Warning, "",
		"%s", nil}
	PinsOverlap = Kind{codes.PinsOverlap, api.Error, "",
		"subnet %s overlaps %s, so only one of them can be created; change or omit one", nil}
	HostBits = Kind{codes.PinInvalid, api.Error, "",
		"%s has host bits set, which Docker rejects from version 25; write %s", nil}
	OutsideSubnet = Kind{codes.PinInvalid, api.Error, "",
		"%s, %s, is not an address of subnet %s, so Docker rejects the network; change or omit it", nil}
	FixedOutsideSubnets = Kind{codes.PinInvalid, api.Error, "",
		"the fixed address %s is in none of its pinned subnets, so Docker does not start that service; " +
			"change the address, or pin a subnet around it", nil}
	OverlayNeedsTag = Kind{codes.PinInvalid, api.Error, "",
		"Swarm takes only the plugin's tagged name, so Docker rejects the network; write this", nil}
	UnpinnedBridge = Kind{codes.Unprotected, api.Warning, "",
		"it has no pinned IPv4 subnet and does not name safe-ipam, so Docker may give it a range that is in use; " +
			"run 'sudo safe-ipam protect', or add these lines", nil}
	UnpinnedOverlay = Kind{codes.Unprotected, api.Warning, "",
		"it has no pinned IPv4 subnet and does not name safe-ipam, so Swarm may give it a range that its containers need; add these lines",
		nil}
	OptionsDropped = Kind{codes.OptionsDropped, api.Warning, "",
		"Compose %s drops ipam.options, so the network is judged without them; use Compose 5.5.1 or later%s", nil}
)
