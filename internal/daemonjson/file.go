package daemonjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"safe-ipam/internal/text"
)

const poolsKey = "default-address-pools"

// A File is a daemon.json. Its members keep their order and their spelling.
type File struct {
	path    string
	members []member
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

// Merge returns the file's text with config in it. IPv6 pools are kept.
func (f *File) Merge(config Config) ([]byte, error) {
	var pools []json.RawMessage
	for _, pool := range config.Pools {
		pools = append(pools, marshal(pool))
	}
	for _, m := range f.members {
		// dockerd would refuse to start with any of these beside the new bip.
		if slices.Contains([]string{"bridge", "fixed-cidr", "default-gateway"}, m.name) && string(m.value) != `""` && string(m.value) != "null" &&
			(m.name != "bridge" || string(m.value) != `"none"`) {
			return nil, fmt.Errorf("%s sets %q, which does not go with a new bip; remove it first, or copy only %s from 'safe-ipam daemon-config'", f.path, m.name, poolsKey)
		}
		if m.name == poolsKey {
			pools = append(pools, ipv6Pools(m.value)...)
		}
	}
	members := with(f.members, member{poolsKey, marshal(pools)})
	if !slices.ContainsFunc(members, func(m member) bool { return m.name == "bridge" && string(m.value) == `"none"` }) {
		members = with(members, member{"bip", marshal(config.BIP)})
	}

	var lines [][]byte
	for _, m := range members {
		lines = append(lines, slices.Concat(marshal(m.name), []byte(":"), m.value))
	}
	var out bytes.Buffer
	err := json.Indent(&out, slices.Concat([]byte("{"), bytes.Join(lines, []byte(",")), []byte("}\n")), "", "  ")
	return out.Bytes(), err
}

func ipv6Pools(array json.RawMessage) []json.RawMessage {
	var pools []json.RawMessage
	_ = json.Unmarshal(array, &pools) // Anything else is replaced.
	return slices.DeleteFunc(pools, func(raw json.RawMessage) bool {
		var pool struct{ Base netip.Prefix }
		return json.Unmarshal(raw, &pool) != nil || !pool.Base.Addr().Is6()
	})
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

// Replace puts content in the file's place in one step. The old file is kept
// under a new name, which it returns.
func (f *File) Replace(content []byte) (backup string, err error) {
	path, err := filepath.EvalSymlinks(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", os.WriteFile(f.path, content, 0o644)
	}
	info, statErr := os.Stat(path)
	if err := errors.Join(err, statErr); err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", path)
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".daemon.json-*")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	_, err = draft.Write(content)
	if owner, ok := info.Sys().(*syscall.Stat_t); ok {
		_ = draft.Chown(int(owner.Uid), int(owner.Gid)) // Only root may, and others own the draft already.
	}
	if err := errors.Join(err, draft.Chmod(info.Mode().Perm()), draft.Sync(), draft.Close()); err != nil {
		return "", err
	}
	backup = path + ".bak"
	for n := 1; ; n++ {
		if err = os.Link(path, backup); !errors.Is(err, fs.ErrExist) {
			break
		}
		backup = fmt.Sprintf("%s.bak.%d", path, n)
	}
	if err != nil {
		return "", err
	}
	return backup, os.Rename(draft.Name(), path)
}
