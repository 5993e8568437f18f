package dockerd

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/file"
)

// A File is a daemon.json. An edit returns a copy, with the owner's layout and encoding.
type File struct {
	path string
	// text is UTF-8. It is nil if there is no file.
	text []byte
	// encoding is nil unless the file has a byte-order mark.
	encoding encoding.Encoding
	keys     []string
	values   map[string]json.RawMessage // Of several members with one key, the last counts.
}

// Read parses the file at path. One that does not exist yields an empty File
// together with fs.ErrNotExist.
func Read(path string) (*File, error) {
	content, err := file.Read(path)
	if err != nil {
		return &File{path: path}, err
	}
	return Parse(path, content)
}

// Parse returns the file that has these bytes. As for dockerd, they are UTF-8 unless a byte-order mark says otherwise.
func Parse(path string, content []byte) (*File, error) {
	text, _, err := transform.Bytes(transform.Chain(unicode.BOMOverride(transform.Nop), encoding.UTF8Validator), content)
	if err != nil {
		return nil, fmt.Errorf("%s is not valid UTF-8, so dockerd cannot read it either; save it as UTF-8", path)
	}
	empty := &File{path: path, encoding: markedEncoding(content)}
	trimmed := bytes.TrimSpace(text)
	if len(trimmed) == 0 {
		return empty.withText(text), nil
	}
	var syntax *json.SyntaxError
	if err := json.Unmarshal(text, new(json.RawMessage)); errors.As(err, &syntax) {
		line := 1 + bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n"))
		return nil, fmt.Errorf("%s is not valid JSON at line %d: %w; dockerd takes UTF-8 with no comments or trailing commas",
			path, line, err)
	}
	if trimmed[0] != '{' {
		return nil, fmt.Errorf("%s is not a JSON object; it must begin with {", path)
	}
	return empty.withText(text), nil
}

// markedEncoding returns the one whose byte-order mark a file starts with, if any.
func markedEncoding(content []byte) encoding.Encoding {
	for mark, marked := range map[string]encoding.Encoding{
		"\xef\xbb\xbf": unicode.UTF8BOM,
		"\xff\xfe":     unicode.UTF16(unicode.LittleEndian, unicode.UseBOM),
		"\xfe\xff":     unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		if bytes.HasPrefix(content, []byte(mark)) {
			return marked
		}
	}
	return nil
}

// withText returns a copy with another text, which is a JSON object or blank.
func (f *File) withText(text []byte) *File {
	edited := &File{path: f.path, text: append([]byte{}, text...), encoding: f.encoding, values: map[string]json.RawMessage{}}
	for _, member := range parseDocument(text).object.Members {
		key := keyOf(member)
		if !edited.Has(key) {
			edited.keys = append(edited.keys, key)
		}
		edited.values[key] = spellingOf(member.Value)
	}
	return edited
}

// JSON returns the file's text in UTF-8, or an empty object if the file is blank or absent.
func (f *File) JSON() []byte {
	return parseDocument(f.text).root.Pack()
}

// Bytes returns the file's text in its own encoding.
func (f *File) Bytes() []byte {
	if f.encoding == nil {
		return f.text
	}
	encoded, _ := f.encoding.NewEncoder().Bytes(f.text) // Each of them has all of Unicode.
	return encoded
}

// IsBareJSON reports whether the file is absent, or JSON with no byte-order mark.
func (f *File) IsBareJSON() bool {
	return f.IsAbsent() || json.Valid(f.Bytes())
}

// withoutMark returns a copy that is saved as UTF-8 with no byte-order mark.
func (f *File) withoutMark() *File {
	unmarked := *f
	unmarked.encoding = nil
	return &unmarked
}

// IsAbsent reports whether there is no file.
func (f *File) IsAbsent() bool {
	return f == nil || f.text == nil
}

// Has reports whether the file has a key.
func (f *File) Has(name string) bool {
	return f != nil && f.values[name] != nil
}

// Text returns a key's value, if the value is a string.
func (f *File) Text(name string) (s string) {
	if f.Has(name) {
		_ = json.Unmarshal(f.values[name], &s)
	}
	return s
}

// List returns a key's value, which must be an array of strings if it is there.
func (f *File) List(name string) (list []string, _ error) {
	if f.Has(name) && json.Unmarshal(f.values[name], &list) != nil {
		return nil, fmt.Errorf(`%s sets %q to something other than a list of strings; write it like ["one", "two"]`, f.path, name)
	}
	return list, nil
}

// WithList returns a copy with a key set to list. An empty one takes the key out,
// since dockerd would not start with both the key and its flag.
func (f *File) WithList(name string, list []string) *File {
	if len(list) == 0 {
		return f.with(name, nil)
	}
	return f.with(name, marshal(list))
}

// with returns a copy in which a key has another value, or none.
func (f *File) with(key string, value json.RawMessage) *File {
	doc := parseDocument(f.text)
	if value == nil {
		doc.remove(key)
	} else if !f.Has(key) || !same(f.values[key], value) {
		doc.set(key, value)
	}
	return f.withText(doc.root.Pack())
}

// withSpelling is with for a value whose layout is to stay as it is.
func (f *File) withSpelling(key string, value hujson.Value) *File {
	doc := parseDocument(f.text)
	doc.member(key).Value.Value = value.Value
	return f.withText(doc.root.Pack())
}

func marshal[T any](v T) json.RawMessage {
	b, _ := json.Marshal(v) // None of our types can fail.
	return b
}

func (f *File) allPools() ([]cidr.Pool, error) {
	var pools []cidr.Pool
	if f.Has(string(Pools)) && json.Unmarshal(f.values[string(Pools)], &pools) != nil {
		return nil, fmt.Errorf(`%s sets %q to something other than a list of pools; write each like {"base": "10.80.0.0/16", "size": 24}`,
			f.path, string(Pools))
	}
	return pools, nil
}

// Pools returns the file's IPv4 pools.
func (f *File) Pools() ([]cidr.Pool, error) {
	pools, err := f.allPools()
	return slices.DeleteFunc(pools, func(p cidr.Pool) bool { return !p.Base.Addr().Is4() }), err
}

// HasIPv6Pool reports whether any of the file's pools is of IPv6.
func (f *File) HasIPv6Pool() bool {
	pools, _ := f.allPools() // Pools says what is wrong.
	return slices.ContainsFunc(pools, func(p cidr.Pool) bool { return p.Base.Addr().Is6() })
}

// Merge returns a copy with ranges in it. What the ranges leave empty stays, and so do IPv6 pools.
func (f *File) Merge(r Ranges) *File {
	if r.Pools != nil {
		var pools []json.RawMessage
		_ = json.Unmarshal(f.values[string(Pools)], &pools) // Pools has said what is wrong.
		pools = slices.DeleteFunc(pools, func(raw json.RawMessage) bool {
			var pool cidr.Pool
			return json.Unmarshal(raw, &pool) != nil || !pool.Base.Addr().Is6()
		})
		for i, pool := range r.Pools {
			pools = slices.Insert(pools, i, marshal(pool))
		}
		f = f.with(string(Pools), marshal(pools))
	}
	if r.BIP.IsValid() {
		f = f.with(string(BIP), marshal(r.BIP))
	}
	return f
}

// Readdressed returns a copy in which a key has another address in its value.
func (f *File) Readdressed(key string, old, next netip.Addr) *File {
	value := addressPattern(old).ReplaceAll(f.values[key], []byte("${1}"+next.String()+"${2}"))
	return f.withSpelling(key, parseValue(value))
}

// Mentioning returns the keys, other than the ranges themselves, whose values hold an address.
func (f *File) Mentioning(addr netip.Addr) []string {
	return slices.DeleteFunc(slices.Clone(f.keys), func(key string) bool {
		return key == string(BIP) || key == string(Pools) || !addressPattern(addr).Match(f.values[key])
	})
}

// addressPattern matches an IPv4 address, alone or with a port, and not as part of a range.
func addressPattern(addr netip.Addr) *regexp.Regexp {
	return regexp.MustCompile(`(^|[^\d.])` + regexp.QuoteMeta(addr.String()) + `($|[^\d./]|/\D)`)
}
