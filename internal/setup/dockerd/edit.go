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
}

// With returns the settings as they would be if the file had this content.
func (c Config) With(content []byte) (_ Config, err error) {
	c.File, err = parse(c.Path, content)
	return c, err
}

// EditsTo returns the edits that make another file of this one.
func (f *File) EditsTo(other *File) (edits []Edit) {
	for _, key := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(f.keys, other.keys)))) {
		if !same(f.values[key], other.values[key]) {
			edits = append(edits, Edit{key, f.values[key], other.values[key]})
		}
	}
	return edits
}

// Undone returns the file's text without these edits, which were made in this order, or never.
// What others have changed since stays: a whole value, or in a list each entry.
func (f *File) Undone(edits []Edit) ([]byte, error) {
	for _, e := range slices.Backward(edits) {
		f = f.with(e.Key, e.undo(f.values[e.Key]))
	}
	return f.render()
}

func (e Edit) undo(now json.RawMessage) json.RawMessage {
	if same(now, e.After) {
		return e.Before
	}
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
	added, removed := slices.DeleteFunc(slices.Clone(after), in(before)), slices.DeleteFunc(before, in(after))
	if !slices.ContainsFunc(entries, in(added)) {
		return now // The list is all theirs.
	}
	entries = slices.DeleteFunc(entries, in(added))
	if entries = append(slices.DeleteFunc(removed, in(entries)), entries...); len(entries) == 0 && e.Before == nil {
		return nil
	}
	return marshal(append([]json.RawMessage{}, entries...))
}

// same reports whether two values mean the same, however they are spelt.
func same(a, b json.RawMessage) bool {
	var first, second any
	_, _ = json.Unmarshal(a, &first), json.Unmarshal(b, &second) // One that is absent stays nil.
	return reflect.DeepEqual(first, second)
}

// IsOn reports whether the file or the flags switch a setting on.
func (c Config) IsOn(s Setting) bool {
	return same(c.File.values[string(s)], marshal(true)) || last(c.Flags.Values(s)) == "true"
}

// WithSwitch returns the file's text with a setting on or off, or for nil without it.
func (f *File) WithSwitch(s Setting, on *bool) ([]byte, error) {
	if on == nil {
		return f.with(string(s), nil).render()
	}
	return f.with(string(s), marshal(*on)).render()
}

// IsEmpty reports whether the file sets nothing.
func (f *File) IsEmpty() bool {
	return !slices.ContainsFunc(f.keys, f.Has)
}
