package reach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"go4.org/netipx"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// A Target is an address or a range that someone asks about.
type Target struct {
	// Name is the host name that has led to it, if one has.
	Name  string       `json:"name,omitempty"`
	Range netip.Prefix `json:"range"`
}

// String names it, for use inside a sentence.
func (t Target) String() string {
	switch {
	case t.Name != "":
		return fmt.Sprintf("%s (%s)", t.Name, t.Range.Addr())
	case t.Range.IsSingleIP():
		return t.Range.Addr().String()
	}
	return t.Range.String()
}

const (
	// widestRange is the prefix length of the largest private range. Docker could not be kept off anything wider.
	widestRange = 8
	maxTargets  = 256
	// resolverPatience is enough for a name server that is hidden to fail, and for the next to answer.
	resolverPatience = 12 * time.Second
)

// ParseTargets takes addresses, ranges and host names, also with a port or inside a URL, as people paste them.
// Only a name causes any traffic.
func ParseTargets(ctx context.Context, args []string) (targets []Target, _ error) {
	for _, arg := range args {
		found, err := parseTarget(ctx, strings.TrimSpace(arg))
		if err != nil {
			return nil, err
		}
		for _, t := range found {
			if t.Range.Bits() < widestRange || t.Range.Addr().IsUnspecified() {
				return nil, fmt.Errorf("%s is no machine and no site's range; give an address, or a range of a /%d at most",
					text.Quote(arg), widestRange)
			}
			if !slices.Contains(targets, t) {
				targets = append(targets, t)
			}
		}
		if len(targets) > maxTargets {
			return nil, fmt.Errorf(
				"those are more than the limit of %d addresses and ranges; for a site's list, run 'safe-ipam doctor --exclude-from FILE'",
				maxTargets)
		}
	}
	return targets, nil
}

func parseTarget(ctx context.Context, arg string) (targets []Target, _ error) {
	if p, err := netip.ParsePrefix(arg); err == nil {
		return []Target{{Range: p.Masked()}}, nil
	}
	if span, err := netipx.ParseIPRange(arg); err == nil {
		for _, p := range span.Prefixes() {
			targets = append(targets, Target{Range: p})
		}
		return targets, nil
	}
	name := hostIn(arg)
	if addr, err := netip.ParseAddr(name); err == nil {
		return []Target{{Range: single(addr)}}, nil
	}
	// A resolver would take 10.20.5 for 10.20.0.5, or ask the site's name server about a typing error.
	if !regexp.MustCompile(`^[\w.-]*[a-zA-Z][\w.-]*$`).MatchString(name) {
		return nil, fmt.Errorf(
			"%s is neither an address, a range nor a host name; write it like 10.20.0.5, 10.20.0.0/16 or git.example.com", text.Quote(arg))
	}

	ctx, cancel := context.WithTimeout(ctx, resolverPatience)
	defer cancel()
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	if failure, _ := errors.AsType[*net.DNSError](err); failure != nil && failure.IsNotFound {
		return nil, fmt.Errorf("no machine is called %s; check the name, or give its address", text.Quote(name))
	} else if err != nil {
		return nil, fmt.Errorf("%w; give its address, or run 'safe-ipam doctor' to see whether a network hides the name server", err)
	}
	for _, addr := range addresses {
		targets = append(targets, Target{Name: name, Range: single(addr)})
	}
	return targets, nil
}

// hostIn returns the host of a URL, of HOST:PORT or of USER@HOST, and anything else as it is.
func hostIn(arg string) string {
	if _, err := netip.ParseAddr(arg); err == nil {
		return arg
	}
	if u, err := url.Parse(arg); err == nil && u.Host != "" {
		return u.Hostname()
	}
	if u, err := url.Parse("//" + arg); err == nil && u.Path == "" {
		return u.Hostname()
	}
	return arg
}

func single(addr netip.Addr) netip.Prefix {
	return cidr.Single(addr.Unmap().WithZone(""))
}
