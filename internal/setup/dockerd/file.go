package dockerd

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"safe-ipam/internal/file"
	"safe-ipam/internal/settings"
)

// A File is a daemon.json. Its members keep their order and their spelling.
type File struct {
	path   string
	keys   []string
	values map[string]json.RawMessage // Of several members with one key, the last counts.
	// original is nil if there was no file.
	original []byte
}

// Read parses the file at path. One that does not exist yields an empty File
// together with fs.ErrNotExist.
func Read(path string) (*File, error) {
	content, err := file.Read(path)
	if err != nil {
		return &File{path: path}, err
	}
	return parse(path, content)
}

func parse(path string, content []byte) (_ *File, err error) {
	f := &File{path: path, original: content}
	// As for dockerd, it is UTF-8 unless a byte-order mark says otherwise.
	if content, _, err = transform.Bytes(transform.Chain(unicode.BOMOverride(transform.Nop), encoding.UTF8Validator), content); err != nil {
		return nil, fmt.Errorf("%s is not valid UTF-8, so dockerd cannot read it either; save it as UTF-8", path)
	}
	if len(bytes.TrimSpace(content)) == 0 {
		return f, nil
	}
	var syntax *json.SyntaxError
	if err := json.Unmarshal(content, new(json.RawMessage)); errors.As(err, &syntax) {
		line := 1 + bytes.Count(content[:max(syntax.Offset-1, 0)], []byte("\n"))
		return nil, fmt.Errorf("%s is not valid JSON at line %d: %w; dockerd takes UTF-8 with no comments or trailing commas", path, line, err)
	}
	decoder := json.NewDecoder(bytes.NewReader(content))
	if open, _ := decoder.Token(); open != json.Delim('{') {
		return nil, fmt.Errorf("%s is not a JSON object; it must begin with {", path)
	}
	for decoder.More() {
		name, err := decoder.Token()
		var value json.RawMessage
		if err := errors.Join(err, decoder.Decode(&value)); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		f.set(fmt.Sprint(name), value)
	}
	return f, nil
}

// IsBareJSON reports whether the file is absent, or JSON with no byte-order mark.
func (f *File) IsBareJSON() bool {
	return f.IsAbsent() || json.Valid(f.original)
}

// IsAbsent reports whether there was no file.
func (f *File) IsAbsent() bool {
	return f == nil || f.original == nil
}

// Has reports whether the file has a key.
func (f *File) Has(name string) bool {
	return f != nil && f.values[name] != nil
}

// Text returns a key's value, if that is a string.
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

// WithList returns the file's text with a key set to list. An empty one takes the key out,
// since dockerd would not start with that and its flag.
func (f *File) WithList(name string, list []string) ([]byte, error) {
	if len(list) == 0 {
		return f.with(name, nil).render()
	}
	return f.with(name, marshal(list)).render()
}

func (f *File) set(key string, value json.RawMessage) {
	if f.values == nil {
		f.values = map[string]json.RawMessage{}
	}
	if _, known := f.values[key]; !known {
		f.keys = append(f.keys, key)
	}
	f.values[key] = value
}

// with returns a copy in which a key has another value, or none.
func (f *File) with(key string, value json.RawMessage) *File {
	edited := &File{f.path, slices.Clip(f.keys), maps.Clone(f.values), f.original}
	edited.set(key, value)
	return edited
}

func (f *File) render() ([]byte, error) {
	var members [][]byte
	for _, key := range f.keys {
		if f.Has(key) {
			members = append(members, slices.Concat(marshal(key), []byte(":"), f.values[key]))
		}
	}
	var out bytes.Buffer
	err := json.Indent(&out, slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}\n")), "", "  ")
	return out.Bytes(), err
}

func marshal[T any](v T) json.RawMessage {
	b, _ := json.Marshal(v) // None of our types can fail.
	return b
}

// Pools returns the file's IPv4 pools.
func (f *File) Pools() ([]settings.Pool, error) {
	var pools []settings.Pool
	if f.Has(string(Pools)) && json.Unmarshal(f.values[string(Pools)], &pools) != nil {
		return nil, fmt.Errorf(`%s sets %q to something other than a list of pools; write each like {"base": "10.80.0.0/16", "size": 24}`, f.path, string(Pools))
	}
	return slices.DeleteFunc(pools, func(p settings.Pool) bool { return !p.Base.Addr().Is4() }), nil
}

// HasIPv6Pool reports whether any of the file's pools is one.
func (f *File) HasIPv6Pool() bool {
	var pools []settings.Pool
	_ = json.Unmarshal(f.values[string(Pools)], &pools) // Pools says what is wrong.
	return slices.ContainsFunc(pools, func(p settings.Pool) bool { return p.Base.Addr().Is6() })
}

// Merge returns the file's text with ranges in it. What those leave empty stays, and so do IPv6 pools.
func (f *File) Merge(r Ranges) ([]byte, error) {
	if r.Pools != nil {
		var pools []json.RawMessage
		_ = json.Unmarshal(f.values[string(Pools)], &pools) // Pools has said what is wrong.
		pools = slices.DeleteFunc(pools, func(raw json.RawMessage) bool {
			var pool settings.Pool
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
	return f.render()
}

// Readdressed returns a copy in which a key has another address in its value.
func (f *File) Readdressed(key string, old, next netip.Addr) *File {
	return f.with(key, addressPattern(old).ReplaceAll(f.values[key], []byte("${1}"+next.String()+"${2}")))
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

// Restore puts back the file as it was read.
func (f *File) Restore() error {
	if f.IsAbsent() {
		return f.Remove()
	}
	return f.Write(f.original)
}

// Remove deletes the file, and leaves any link to it.
func (f *File) Remove() error {
	path, err := filepath.EvalSymlinks(f.path)
	if err != nil {
		return err
	}
	return os.Remove(path)
}

// realPath follows links, and makes the directory of a file that does not exist yet.
func (f *File) realPath() (string, error) {
	path, err := filepath.EvalSymlinks(f.path)
	if !errors.Is(err, fs.ErrNotExist) {
		return path, err
	}
	if path, err = os.Readlink(f.path); err != nil {
		path = f.path
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(f.path), path)
	}
	return path, os.MkdirAll(filepath.Dir(path), 0o755)
}

// Write puts content in the file's place in one step, which a power cut does not undo.
func (f *File) Write(content []byte) error {
	path, err := f.realPath()
	if err != nil {
		return err
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	return file.Replace(path, content, 0o644)
}

// BackUp keeps the file under a new name, which it returns, with other content if that is given.
// It does nothing if there is no file.
func (f *File) BackUp(content []byte) (backup string, _ error) {
	path, err := filepath.EvalSymlinks(f.path)
	if err != nil {
		return "", nil
	}
	backup = path + ".bak"
	for n := 1; ; n++ {
		if err = os.Link(path, backup); !errors.Is(err, fs.ErrExist) {
			break
		}
		backup = fmt.Sprintf("%s.bak.%d", path, n)
	}
	if err == nil && content != nil {
		if err = file.Replace(backup, content, 0o644); err != nil {
			err = errors.Join(err, os.Remove(backup))
		}
	}
	return backup, err
}
