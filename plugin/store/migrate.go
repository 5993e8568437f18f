package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/settings"
	"safe-ipam/ipam/state"
)

// This file reads what earlier formats had.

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

// The files that lay beside a state file of format 2.
const (
	settingsFile = "settings.json"
	overlaysFile = "overlays.log"
)

// readBesideFormat2 returns what the files hold, and what is wrong with them.
func readBesideFormat2(dir string) (r Records, damage, failure error) {
	stored, storedErr := os.ReadFile(filepath.Join(dir, settingsFile))
	log, logErr := os.ReadFile(filepath.Join(dir, overlaysFile))
	for _, err := range []error{storedErr, logErr} {
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return r, nil, err
		}
	}
	r.Overlays, damage = decodeLog(string(log))
	if storedErr == nil {
		r.Settings = decodeSettings(stored)
	}
	return r, damage, nil
}

// decodeSettings takes any name that it does not know for damage, as that file had no checksum.
func decodeSettings(content []byte) *settings.Stored {
	var stored settings.Stored
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.DisallowUnknownFields()
	unknown := func(name settings.Name) bool { return !slices.Contains(settings.AllNames(), name) }
	if decoder.Decode(&stored) != nil || slices.ContainsFunc(slices.Collect(maps.Keys(stored.InForce())), unknown) {
		return &settings.Stored{Lost: true}
	}
	return &stored
}

// decodeLog keeps of a damaged log only the subnets, under ids that have no tag.
func decodeLog(content string) (log state.Log, damage error) {
	for whole := range strings.Lines(content) {
		sum, line, _ := strings.Cut(strings.TrimSuffix(whole, "\n"), " ")
		boot, isHeader := strings.CutPrefix(line, "overlays 1 ")
		e, err := decodeEvent(line)
		log.Whole = true
		switch {
		case sum != fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(line))) || !isHeader && err != nil:
			damage = fmt.Errorf("%s is damaged", overlaysFile)
		case isHeader:
			n, _ := strconv.ParseUint(boot, 16, 64)
			log.Boot = state.Boot(n)
		default:
			log.Events = append(log.Events, e)
		}
	}
	for i := 0; damage != nil && i < len(log.Events); i++ {
		log.Events[i] = state.Event{Op: state.OpHold, ID: state.PoolID{GrantID: log.Events[i].ID.GrantID}}
	}
	return log, damage
}
