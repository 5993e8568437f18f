package wrap

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"safe-ipam/internal/api"
	"safe-ipam/internal/daemonjson"
	"safe-ipam/internal/dockerd"
	"safe-ipam/internal/engine"
)

// dockerd does not start with a setting that is both a flag and in its file, so nothing is
// added that either has.

// guardFlags returns the flags that put the guard in force, and the socket at which the agent
// will find the engine.
func guardFlags(c dockerd.Config) (flags []string, socket string, _ error) {
	switch {
	case c.FileErr != nil:
		return nil, "", c.FileErr
	case c.Guard() != "":
	case c.File.Has(string(dockerd.Authorizers)):
		return nil, "", fmt.Errorf("%s sets %s, so the guard cannot be added as a flag; add %q to that list", c.Path, dockerd.Authorizers, engine.HostAgentName)
	default:
		flags = append(flags, "--"+dockerd.Authorizers.Flag()+"="+engine.HostAgentName)
	}
	if sockets := c.Sockets(); len(sockets) > 0 {
		return flags, sockets[0], nil
	}
	host := "unix://" + engine.DefaultSocket
	if c.File.Has(string(dockerd.Hosts)) {
		return nil, "", fmt.Errorf("the agent needs a Unix socket of the engine's; add %q to %s in %s", host, dockerd.Hosts, c.Path)
	}
	return append(flags, "--host="+host), engine.DefaultSocket, nil
}

// poolFlags returns the flags that give docker0 and the built-in driver safe ranges.
func poolFlags(c dockerd.Config, driver api.Advisor, notef func(string, ...any)) ([]string, error) {
	status, err := driver.Status()
	if problem := cmp.Or(status.BadSetting, status.BadState); err != nil || problem != "" {
		return nil, cmp.Or(err, errors.New(problem))
	}
	for _, value := range c.Values(dockerd.BIP) {
		if bip, malformed := netip.ParsePrefix(value); malformed == nil { // Else dockerd says so itself.
			if err := checkBIP(bip, driver); err != nil {
				return nil, err
			}
		}
	}
	given := map[dockerd.Setting]bool{
		dockerd.Pools: c.Has(dockerd.Pools),
		dockerd.BIP:   slices.ContainsFunc([]dockerd.Setting{dockerd.BIP, dockerd.Bridge, dockerd.FixedCIDR, dockerd.DefaultGateway}, c.Has),
	}
	if given[dockerd.Pools] && given[dockerd.BIP] {
		return nil, nil
	}
	chosen, verdict, err := daemonjson.Choose(driver)
	if err != nil || !verdict.Accepted {
		return nil, cmp.Or(err, errors.New(verdict.Refusal))
	}
	// A setting that has docker0's usual address means docker0, unless that address is the uplink's.
	if usual := dockerd.BuiltInBIP(); (len(c.File.Mentioning(usual.Addr())) > 0 || c.Flags.Mentioning(usual.Addr()) != "") && checkBIP(usual, driver) == nil {
		chosen.BIP = usual
	}
	for _, warning := range verdict.Warnings {
		notef("%s", warning)
	}
	return slices.DeleteFunc(chosen.Flags(), func(flag string) bool {
		return given[dockerd.BIP] && strings.HasPrefix(flag, "--"+dockerd.BIP.Flag()) || given[dockerd.Pools] && strings.HasPrefix(flag, "--"+dockerd.Pools.Flag())
	}), nil
}

// checkBIP judges a subnet that is given for docker0, which no guard gets to see.
func checkBIP(bip netip.Prefix, driver api.Advisor) error {
	verdicts, err := driver.Check([]api.Pin{{Subnet: bip.Masked().String(), Bridges: []string{"docker0"}, Fixed: []netip.Addr{bip.Addr()}}})
	if err != nil {
		return err
	}
	if cause, _, _ := strings.Cut(verdicts[0].Refusal, "; "); cause != "" {
		return fmt.Errorf("bip %s is harmful: %s; leave it out, and a safe one is chosen", bip, cause)
	}
	return nil
}
