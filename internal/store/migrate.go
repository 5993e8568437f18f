package store

import (
	"encoding/json"
	"fmt"
	"net/netip"

	"safe-ipam/internal/state"
)

// This file reads what format 1 has in place of holders and uses.

// migrateGrant gives a grant the holders that format 1 only counted. The ids of
// their networks have no tag.
func migrateGrant(grant *state.Grant, value []byte) error {
	const absurd = 1 << 16 // The digest has not been checked yet.
	var old struct {
		Networks int
		Gateways []netip.Addr
	}
	if err := json.Unmarshal(value, &old); err != nil {
		return err
	}
	if old.Networks > absurd {
		return fmt.Errorf("%s is held by %d networks", grant.ID, old.Networks)
	}
	grant.Holders = make([]state.Holder, max(old.Networks, len(old.Gateways)))
	for i, gateway := range old.Gateways {
		grant.Holders[i].Gateway = gateway
	}
	return nil
}

// migrateLease allows for auxiliary addresses, which format 1 did not tell from
// a container's fixed one.
func migrateLease(lease *state.Lease) {
	if lease.Held && lease.Fixed {
		lease.Use = state.UseUnsure
	}
}
