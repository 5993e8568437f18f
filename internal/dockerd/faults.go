package dockerd

import (
	"fmt"
	"net/netip"

	"go4.org/netipx"

	"safe-ipam/internal/text"
)

// RangeFault says why dockerd would not start with the ranges of its settings, if it would not.
// It does not rest on 'dockerd --validate', which is missing before 23 and makes no network.
func (c Config) RangeFault() error {
	pools, err := c.File.allPools()
	if err != nil {
		return err
	}
	for _, pool := range pools {
		if widest, narrowest := max(pool.Base.Bits(), 1), pool.Base.Addr().BitLen(); pool.Size < widest || pool.Size > narrowest {
			return fmt.Errorf(`the pool %s cannot be cut into networks of size %d; `+
				`"size" is their prefix length, as in {"base": "10.80.0.0/16", "size": 24}`, pool.Base, pool.Size)
		}
	}
	if fixed := c.given(FixedCIDR); fixed != "" && !c.prefix(FixedCIDR).IsValid() {
		return fmt.Errorf("fixed-cidr %s is not a range; write it like 10.80.0.0/25, or remove it", text.Quote(fixed))
	}
	if c.given(BIP) == "" {
		return nil
	}
	return c.bipFault()
}

func (c Config) bipFault() error {
	bip := c.prefix(BIP)
	gateway, _ := netip.ParseAddr(c.given(DefaultGateway))
	switch {
	case !bip.Addr().Is4():
		return fmt.Errorf("bip %s is not an IPv4 address with a prefix length; write it like 10.80.0.1/24, or remove it",
			text.Quote(c.given(BIP)))
	case c.given(Bridge) != "":
		return fmt.Errorf("dockerd takes only one of %s and %s; remove the other", BIP, Bridge)
	case !isHostAddress(bip):
		return fmt.Errorf("bip %s is %s; write %s", bip, noHostAddress, firstAddress(bip))
	case gateway.IsValid() && (!bip.Contains(gateway) || gateway == bip.Addr()):
		return fmt.Errorf("default-gateway %s is not another address in the subnet of bip %s; change it, or remove it", gateway, bip)
	}
	return nil
}

const noHostAddress = "the first or the last address of its subnet, which docker0 cannot have"

// isHostAddress reports whether an interface can have an IPv4 address in its subnet.
func isHostAddress(p netip.Prefix) bool {
	const pointToPoint = 31
	return p.Bits() >= pointToPoint || p != p.Masked() && p.Addr() != netipx.PrefixLastIP(p)
}

// firstAddress returns the one that Docker gives to the bridge of a subnet.
func firstAddress(subnet netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(subnet.Masked().Addr().Next(), subnet.Bits())
}
