package daemonjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"safe-ipam/internal/text"
)

// A File is a daemon.json. Its members keep their order and their spelling.
type File struct {
	path    string
	members []member
	// original is nil if there was no file.
	original []byte
}

type member struct {
	name  string
	value json.RawMessage
}

// Read parses the file at path. One that does not exist yields an empty File
// together with fs.ErrNotExist.
func Read(path string) (*File, error) {
	f := &File{path: path}
	content, err := text.ReadFile(path)
	if err != nil {
		return f, err
	}
	f.original = content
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
		m := member{name: fmt.Sprint(name)}
		if err := errors.Join(err, decoder.Decode(&m.value)); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		f.members = append(f.members, m)
	}
	return f, nil
}

// value returns that of the last member of a name, which is the one that counts.
func (f *File) value(name string) (value json.RawMessage) {
	for _, m := range f.members {
		if m.name == name {
			value = m.value
		}
	}
	return value
}

// IsBareJSON reports whether the file is absent, or JSON with no byte-order mark.
func (f *File) IsBareJSON() bool {
	return f.original == nil || json.Valid(f.original)
}

// Has reports whether the file has a key.
func (f *File) Has(name string) bool {
	return f.value(name) != nil
}

// Text returns a key's value, if that is a string.
func (f *File) Text(name string) (s string) {
	_ = json.Unmarshal(f.value(name), &s)
	return s
}

// List returns a key's value, which must be an array of strings if it is there.
func (f *File) List(name string) (list []string, _ error) {
	if f.Has(name) && json.Unmarshal(f.value(name), &list) != nil {
		return nil, fmt.Errorf(`%s sets %q to something other than a list of strings; write it like ["one", "two"]`, f.path, name)
	}
	return list, nil
}

// WithList returns the file's text with a key set to list. An empty one takes the key out,
// since dockerd would not start with that and its flag.
func (f *File) WithList(name string, list []string) ([]byte, error) {
	members := with(f.members, member{name, marshal(list)})
	return render(slices.DeleteFunc(members, func(m member) bool { return m.name == name && len(list) == 0 }))
}

func render(members []member) ([]byte, error) {
	var lines [][]byte
	for _, m := range members {
		lines = append(lines, slices.Concat(marshal(m.name), []byte(":"), m.value))
	}
	var out bytes.Buffer
	err := json.Indent(&out, slices.Concat([]byte("{"), bytes.Join(lines, []byte(",")), []byte("}\n")), "", "  ")
	return out.Bytes(), err
}

// with returns members with m in the place of its namesakes, or else at the end.
func with(members []member, m member) []member {
	namesake := func(other member) bool { return other.name == m.name }
	at := slices.IndexFunc(members, namesake)
	if at < 0 {
		at = len(members)
	}
	return slices.Insert(slices.DeleteFunc(slices.Clone(members), namesake), at, m)
}

func marshal[T any](v T) json.RawMessage {
	b, _ := json.Marshal(v) // None of our types can fail.
	return b
}
