package audit

import (
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"safe-ipam/internal/api"
	"safe-ipam/internal/cidr"
	"safe-ipam/internal/move"
	"safe-ipam/internal/settings"
	"safe-ipam/internal/text"
	"safe-ipam/ipam"
	"safe-ipam/ipam/codes"
	"safe-ipam/routes/host"
)

// This file has the commands that mend several kinds of finding.

// A Restart says whether protect has to restart Docker for a cure.
type Restart bool

// The two ways to run protect.
const (
	WithRestart    Restart = true
	WithoutRestart Restart = false
)

const (
	protectCommand = "sudo safe-ipam protect --yes"
	restartFlag    = " --restart  # stops the containers for a moment; --dry-run names them"
)

// ProtectCommand returns the command that protects a host with these settings, and with some more flags.
func ProtectCommand(s settings.Settings, restart Restart, flags ...string) string {
	words := append([]string{protectCommand}, flags...)
	if s.Mode == settings.Warn {
		words = append(words, "--mode enforce")
	}
	command := strings.Join(words, " ")
	if restart {
		command += restartFlag
	}
	return command
}

func (a *audit) protectCommand(restart Restart, flags ...string) string {
	return ProtectCommand(a.settings, restart, flags...)
}

// ExcludeFlags returns protect's flags for excluding more ranges. Since they replace the list, they repeat what it has now.
func ExcludeFlags(now []netip.Prefix, more ...netip.Prefix) []string {
	list := slices.Clone(now)
	for _, p := range more {
		if !cidr.SetOf(list...).Covers(p) {
			list = append(list, p)
		}
	}
	if len(list) == len(now) {
		return nil
	}
	return []string{"--exclude", strings.ReplaceAll(text.List(list), " ", "")}
}

// cure returns the commands that put a network on a safe subnet.
func (a *audit) cure(s networkSubnet, c ipam.Conflict) []string {
	switch {
	case s.Network == "bridge" && s.Subnet.Addr().Is6():
		return []string{"safe-ipam pick --ipv6  # make that dockerd's fixed-cidr-v6, and restart Docker"}
	case s.Network == "bridge" || s.Network == host.SwarmBridge:
		return []string{a.protectCommand(WithRestart, a.flagsToAvoid(c)...)}
	case move.Movable(s.network) != nil:
		return []string{"safe-ipam pick  # only a plain bridge network can be moved: create this one again on that subnet"}
	case len(s.Fixed) > 0:
		return []string{move.Command("--renumber ", s.Network) + "  # its fixed addresses keep their offsets; --dry-run lists them"}
	}
	return []string{move.Command("", s.Network)}
}

// flagsToAvoid tells protect of a conflict that it would not see by itself: a hidden peer, or a range
// from doctor's own flags.
func (a *audit) flagsToAvoid(c ipam.Conflict) []string {
	switch {
	case c.Code == codes.PeerShadowed:
		return ExcludeFlags(a.stored.Exclude, host.PeerRange(c.With.Prefix.Addr()))
	case c.Code != codes.ExcludeShadowed:
		return nil
	case c.With.Exclusion.File == "":
		return ExcludeFlags(a.stored.Exclude, c.With.Prefix)
	case !slices.ContainsFunc(a.request.Given.Files, func(f settings.RangeFile) bool { return f.Path == c.With.Exclusion.File }):
		return nil
	}
	var flags []string
	for _, path := range append(slices.Clone(a.stored.ExcludeFrom), c.With.Exclusion.File) {
		flags = append(flags, "--exclude-from", text.ShellWord(path))
	}
	return flags
}

// cureFullness returns the commands that give a network more addresses.
func (a *audit) cureFullness(s networkSubnet) []string {
	switch {
	case s.Network == "bridge":
		return []string{"docker network create more  # run further containers there, or give dockerd a wider bip"}
	case move.Movable(s.network) != nil:
		return []string{"# only a plain bridge network can be moved: create this one again, with a larger subnet or range"}
	}
	return a.cure(s, ipam.Conflict{})
}

// morePools returns the commands that add a range which nothing is known to use.
func (a *audit) morePools(v6 bool) []string {
	used := slices.Concat(cidr.Bases(a.settings.Pools), host.Prefixes(a.status.Obstacles))
	for _, hint := range a.status.Hints {
		used = append(used, hint.Prefix)
	}
	for _, span := range []string{"10.80.0.0/12", "172.24.0.0/13"} {
		free, ok := cidr.FirstFree(netipx.RangeOfPrefix(netip.MustParsePrefix(span)), 16, cidr.SetOf(used...), a.settings.Excluded.Set())
		if ok && !v6 && a.canSet() {
			return a.set("POOLS+=" + free.String())
		}
	}
	return []string{"# remove the networks that are not needed, or add a range that your site does not use to POOLS"}
}

// ShareFix finds the one command that cures several findings, if there is one. Protect moves every network
// that a plain move would, so where a finding needs protect anyway, that becomes their fix too.
// Given holds the lists of doctor's own flags, which the next command would not know.
func (r *Report) ShareFix(given settings.Given) {
	isGiven := len(given.Lists) > 0
	var protects, moves []*api.Finding
	for i, f := range r.Findings {
		switch {
		case f.Severity == api.Note || f.Unproven || len(f.Fix) != 1:
		case strings.HasPrefix(f.Fix[0], protectCommand):
			protects = append(protects, &r.Findings[i])
		case f.Code.IsCollision() && advisesPlainMove(f) && !isGiven:
			moves = append(moves, &r.Findings[i])
		}
	}
	// Whoever has chosen MODE=warn is not to end the mode for the sake of a move.
	if !r.WarnOnly && slices.ContainsFunc(protects, func(f *api.Finding) bool { return r.counts(*f) }) {
		r.shareProtect(append(protects, moves...))
	} else {
		r.shareMove(moves)
	}
}

// shareProtect takes the fix that has the most flags, for each finding that has no flag of its own beyond the fix's.
func (r *Report) shareProtect(findings []*api.Finding) {
	flagsOf := func(f *api.Finding) []string {
		command, _ := text.CutComment(f.Fix[0])
		if flags, isProtect := strings.CutPrefix(command, protectCommand); isProtect {
			return strings.Fields(flags)
		}
		return nil
	}
	fullest := slices.MaxFunc(findings, func(f, g *api.Finding) int { return len(flagsOf(f)) - len(flagsOf(g)) })
	fix, flags := fullest.Fix, flagsOf(fullest)
	cured := slices.DeleteFunc(findings, func(f *api.Finding) bool {
		return slices.ContainsFunc(flagsOf(f), func(flag string) bool { return !slices.Contains(flags, flag) })
	})
	if len(cured) < 2 {
		return
	}
	r.Fix = fix[0]
	for _, f := range cured {
		f.Fix, f.SharesFix = fix, true
	}
}

func (r *Report) shareMove(findings []*api.Finding) {
	var names []string
	for _, f := range findings {
		names = append(names, f.Network)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	switch {
	case len(findings) < 2:
		return
	case len(names) > 1 && len(names) == len(move.Colliding(r.Findings)):
		r.Fix = "safe-ipam move --colliding"
	default:
		r.Fix = move.Command("", names...)
	}
	for _, f := range findings {
		f.SharesFix = true
	}
}
