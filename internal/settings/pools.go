package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/text"
)

// A poolEntry is a pool as it was typed.
type poolEntry struct {
	Base string      `json:"base"`
	Size json.Number `json:"size"`
}

func parsePools(value string) ([]cidr.Pool, error) {
	split := splitPools
	if strings.Contains(value, "{") {
		split = decodePools
	}
	entries, err := split(value)
	if err != nil {
		return nil, err
	}
	var pools []cidr.Pool
	for _, entry := range entries {
		pool, err := entry.parse()
		if err != nil {
			return nil, err
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

func (e poolEntry) parse() (cidr.Pool, error) {
	if e.Base == "" {
		return cidr.Pool{}, errors.New("an entry has no base: write base=10.20.0.0/16,size=24")
	}
	base, err := cidr.ParseRange(e.Base)
	if err != nil {
		return cidr.Pool{}, err
	}
	if e.Size == "" {
		return cidr.NewPool(base), nil
	}
	size, err := strconv.Atoi(strings.TrimPrefix(string(e.Size), "/"))
	if err != nil || size < base.Bits() || size > base.Addr().BitLen() {
		return cidr.Pool{}, fmt.Errorf("size %s does not fit %s: use a prefix length from %d to %d",
			text.Quote(string(e.Size)), base, base.Bits(), base.Addr().BitLen())
	}
	return cidr.Pool{Base: base, Size: size}, nil
}

// splitPools reads the list form. Commas part both entries and their halves, so
// a size belongs to the base before it, unless the base has one already.
func splitPools(value string) ([]poolEntry, error) {
	var entries []poolEntry
	for _, field := range text.Fields(value) {
		key, val, keyed := strings.Cut(field, "=")
		if !keyed {
			key, val = "base", field
		}
		last := len(entries) - 1
		key = strings.ToLower(key)
		switch {
		case key != "base" && key != "size" || val == "":
			return nil, fmt.Errorf("%s is not understood: write CIDR, or base=CIDR,size=N", text.Quote(field))
		case key == "base" && last >= 0 && entries[last].Base == "":
			entries[last].Base = val
		case key == "base":
			entries = append(entries, poolEntry{Base: val})
		case last >= 0 && entries[last].Size == "":
			entries[last].Size = json.Number(val)
		default:
			entries = append(entries, poolEntry{Size: json.Number(val)})
		}
	}
	return entries, nil
}

// decodePools reads a default-address-pools array, with or without its key.
func decodePools(value string) ([]poolEntry, error) {
	array := strings.TrimFunc(value, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(text.Quotes, r) })
	keyed := regexp.MustCompile(`(?s)^\{?\s*"?default-address-pools"\s*:\s*(\[.*\])\s*,?\s*\}?$`)
	array = keyed.ReplaceAllString(array, "$1")
	if !strings.HasPrefix(array, "[") {
		array = "[" + array + "]"
	}
	var entries []poolEntry
	decoder := json.NewDecoder(strings.NewReader(array))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&entries)
	if err == nil && decoder.InputOffset() != int64(len(array)) {
		err = errors.New("text after the array")
	}
	if err != nil {
		return nil, fmt.Errorf(
			`%s is not a JSON array of pools (%s): write [{"base":"10.20.0.0/16","size":24}], in single quotes in a shell`,
			text.Quote(value), text.Plain(err.Error()))
	}
	return entries, nil
}
