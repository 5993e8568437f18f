package dockerd

import (
	"encoding/json"
	"reflect"
	"slices"
)

// An Edit is a change of one key of daemon.json. A value is absent where the key is.
type Edit struct {
	Key    string          `json:"key"`
	Before json.RawMessage `json:"before,omitempty"`
	After  json.RawMessage `json:"after,omitempty"`
	// Spelling is Before with the owner's white space, which that does not keep when it is stored.
	Spelling string `json:"spelling,omitempty"`
}

// With returns the settings as they would be with another file.
func (c Config) With(f *File) Config {
	c.File = f
	return c
}

// EditsTo returns the edits that make another file of this one.
func (f *File) EditsTo(other *File) (edits []Edit) {
	for _, key := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(f.keys, other.keys)))) {
		if before, after := f.values[key], other.values[key]; !same(before, after) {
			edits = append(edits, Edit{Key: key, Before: before, After: after, Spelling: string(before)})
		}
	}
	return edits
}

// KeysFor returns, as one line of JSON, the keys that another file has anew or with other values.
func (f *File) KeysFor(other *File) json.RawMessage {
	keys := map[string]json.RawMessage{}
	for _, e := range f.EditsTo(other) {
		keys[e.Key] = e.After
	}
	return marshal(keys)
}

// Undone returns a copy without these edits, which were made in this order, or never.
// What others have changed since stays: a whole value, or in a list each entry.
func (f *File) Undone(edits []Edit) *File {
	for _, e := range slices.Backward(edits) {
		now := f.values[e.Key]
		switch spelling := []byte(e.Spelling); {
		case !same(now, e.After):
			f = f.with(e.Key, e.undoEntries(now))
		case json.Valid(spelling):
			f = f.withSpelling(e.Key, parseValue(spelling))
		default:
			f = f.with(e.Key, e.Before)
		}
	}
	return f
}

// undoEntries returns a value that someone has changed since the edit, less what the edit has done to its
// entries if it is a list.
func (e Edit) undoEntries(now json.RawMessage) json.RawMessage {
	var entries, before, after []json.RawMessage
	if json.Unmarshal(now, &entries) != nil || json.Unmarshal(e.After, &after) != nil {
		return now
	}
	_ = json.Unmarshal(e.Before, &before) // It may be absent.
	in := func(list []json.RawMessage) func(json.RawMessage) bool {
		return func(entry json.RawMessage) bool {
			return slices.ContainsFunc(list, func(other json.RawMessage) bool { return same(entry, other) })
		}
	}
	added := slices.DeleteFunc(slices.Clone(after), in(before))
	removed := slices.DeleteFunc(before, in(after))
	if !slices.ContainsFunc(entries, in(added)) {
		return now // The list is all theirs.
	}
	entries = slices.DeleteFunc(entries, in(added))
	entries = append(slices.DeleteFunc(removed, in(entries)), entries...)
	if len(entries) == 0 && e.Before == nil {
		return nil
	}
	return marshal(append([]json.RawMessage{}, entries...))
}

// same reports whether two values mean the same, however they are spelt.
func same(a, b json.RawMessage) bool {
	var first, second any
	// A value that is absent stays nil.
	_ = json.Unmarshal(a, &first)
	_ = json.Unmarshal(b, &second)
	return reflect.DeepEqual(first, second)
}

// IsOn reports whether the file or the flags switch a setting on.
func (c Config) IsOn(s Setting) bool {
	return same(c.File.values[string(s)], marshal(true)) || last(c.Flags.Values(s)) == "true"
}

// WithSwitch returns a copy with a setting on or off, or for nil without it.
func (f *File) WithSwitch(s Setting, on *bool) *File {
	if on == nil {
		return f.with(string(s), nil)
	}
	return f.with(string(s), marshal(*on))
}

// IsEmpty reports whether the file sets nothing.
func (f *File) IsEmpty() bool {
	return len(f.keys) == 0
}
