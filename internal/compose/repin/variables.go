package repin

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"safe-ipam/internal/compose"
)

// This file moves what the project's variables hold, in its env files.

// A stem is a variable that holds the first parts of a pin, as NET does in ${NET:-172.22.1}.0/24.
type stem struct {
	name, value string
	// covers is all that starts with the written parts.
	covers netip.Prefix
}

var (
	stemOfIPv4 = regexp.MustCompile(`^\d+(\.\d+){1,2}\.?$`)
	stemOfIPv6 = regexp.MustCompile(`^[[:xdigit:]]+(:[[:xdigit:]]+){1,6}:?$`)
	// assignment matches the start of a line of an env file, up to the value.
	assignment = regexp.MustCompile(`^\x{feff}?\s*(?:export\s+)?([\w.-]+)\s*[=:]`)
)

// stemOf returns the stem of one of a network's pins, if it has one that an env file can set.
func (p *planner) stemOf(n compose.Network, pin netip.Prefix) (_ stem, found bool) {
	source := p.original.Source
	written := n.Written[slices.IndexFunc(n.Written, func(s compose.Subnet) bool { return s.Prefix() == pin })].Subnet
	defaults := compose.DefaultsIn(source.Templates[written])
	for _, name := range sortedKeys(defaults) {
		s := stem{name: name, value: cmp.Or(source.Variables[name], defaults[name])}
		if !strings.HasPrefix(written, s.value) || !p.maySet(name) {
			continue
		}
		if parts := len(strings.Split(strings.TrimSuffix(s.value, "."), ".")); stemOfIPv4.MatchString(s.value) {
			s.covers = netip.PrefixFrom(pin.Addr(), 8*parts).Masked()
			return s, true
		}
		if parts := len(strings.Split(strings.TrimSuffix(s.value, ":"), ":")); stemOfIPv6.MatchString(s.value) {
			s.covers = netip.PrefixFrom(pin.Addr(), 16*parts).Masked()
			return s, true
		}
	}
	return stem{}, false
}

// movedTo returns the stem's value for a new subnet. In IPv6 it may get more parts, for which the "::" after it has room.
func (s stem) movedTo(to netip.Prefix) string {
	separator := "."
	parts := strings.Split(to.Addr().String(), ".")
	count := s.covers.Bits() / 8
	if to.Addr().Is6() {
		separator = ":"
		parts = strings.Split(to.Addr().StringExpanded(), ":")
		count = (max(s.covers.Bits(), to.Bits()) + 15) / 16
		for i, part := range parts {
			parts[i] = cmp.Or(strings.TrimLeft(part, "0"), "0")
		}
	}
	value := strings.Join(parts[:count], separator)
	if strings.HasSuffix(s.value, separator) {
		return value + separator
	}
	return value
}

// maySet reports whether an env file decides a variable. The shell's own environment would overrule it.
func (p *planner) maySet(name string) bool {
	_, isExported := os.LookupEnv(name)
	readsNone, _ := strconv.ParseBool(os.Getenv("COMPOSE_DISABLE_ENV_FILE"))
	return !isExported && (len(p.original.Source.EnvFiles) > 0 || !readsNone)
}

// editVariables keeps its edits only if they move no pin but as planned. The override then does all the work.
func (p *planner) editVariables(ctx context.Context) error {
	stems := map[string]Change{}
	for _, m := range p.Moves {
		n := p.original.Networks[slices.IndexFunc(p.original.Networks, func(n compose.Network) bool { return n.Key == m.Network })]
		if s, found := p.stemOf(n, m.From); found {
			stems[s.name] = Change{s.name, s.value, s.movedTo(m.To)}
		}
	}
	files, err := p.envFiles()
	if err != nil {
		return err
	}
	for i := range files {
		p.shiftAssignments(&files[i], stems)
	}
	p.assignDefaults(&files[len(files)-1], stems)

	files = slices.DeleteFunc(files, func(f File) bool { return len(f.Changes) == 0 })
	if len(files) == 0 {
		return nil
	}
	draft, err := p.load(ctx, files...)
	if err == nil && p.hasMoved(draft, false) {
		p.Files, p.Fixed = files, draft
	}
	return nil
}

// envFiles returns the env files of the project, or else the one that Compose would read if it were there.
func (p *planner) envFiles() (files []File, _ error) {
	source := p.original.Source
	paths := source.EnvFiles
	if len(paths) == 0 {
		paths = []string{filepath.Join(source.Dir, ".env")}
	}
	for _, path := range paths {
		f, err := openFile(path, source.Files[0])
		if err != nil {
			return nil, err
		}
		files = append(files, f)
	}
	return files, nil
}

// shiftAssignments changes the addresses in the values, and no other byte.
func (p *planner) shiftAssignments(f *File, stems map[string]Change) {
	f.editValues(func(name, value string) (string, []Change) {
		stem, isStem := stems[name]
		switch {
		case !p.maySet(name):
			return value, nil
		case isStem && strings.Contains(value, stem.From):
			return strings.Replace(value, stem.From, stem.To, 1), []Change{stem}
		}
		return p.shifter.shift(value, name)
	})
}

// editValues gives edit each assignment of an env file, with all that follows the sign on its line.
func (f *File) editValues(edit func(name, value string) (string, []Change)) {
	var edited bytes.Buffer
	for line := range strings.Lines(string(f.content)) {
		if match := assignment.FindStringSubmatch(line); match != nil {
			value, changes := edit(match[1], line[len(match[0]):])
			line = match[0] + value
			f.Changes = append(f.Changes, changes...)
		}
		edited.WriteString(line)
	}
	f.content = edited.Bytes()
}

// assignDefaults sets the variables that have no value, and whose default in a Compose file has an old address.
func (p *planner) assignDefaults(f *File, stems map[string]Change) {
	source, defaults := p.original.Source, map[string]string{}
	for _, result := range sortedKeys(source.Templates) {
		for name, value := range compose.DefaultsIn(source.Templates[result]) {
			defaults[name] = cmp.Or(defaults[name], value)
		}
	}
	for _, name := range sortedKeys(defaults) {
		value, changes := p.shifter.shift(defaults[name], name)
		if stem, isStem := stems[name]; isStem {
			value = stem.To
			changes = []Change{stem}
		}
		if isPlain := !strings.ContainsAny(value, " \t\r\n#$'\"\\"); len(changes) > 0 && isPlain && source.Variables[name] == "" &&
			p.maySet(name) {
			f.appendLines(fmt.Sprintf("%s=%s\n", name, value))
			f.Changes = append(f.Changes, changes...)
		}
	}
}

// appendLines adds lines that end as the file's own do.
func (f *File) appendLines(lines string) {
	if len(f.content) > 0 && !bytes.HasSuffix(f.content, []byte("\n")) {
		lines = "\n" + lines
	}
	if bytes.Contains(f.content, []byte("\r\n")) {
		lines = strings.ReplaceAll(lines, "\n", "\r\n")
	}
	f.content = append(slices.Clip(f.content), lines...)
}
