package repin

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"safe-ipam/internal/cidr"
	"safe-ipam/internal/compose"
	"safe-ipam/internal/file"
	"safe-ipam/internal/references"
	"safe-ipam/internal/text"
)

// This file lists the mentions of the old subnets that the plan does not change.

// A Mention is an old address, with the places that still have it.
type Mention struct {
	Kind    Kind   `json:"kind"`
	Written string `json:"written"`
	// Becomes is what to write, if the mention means the network.
	Becomes string   `json:"becomes"`
	Places  []string `json:"places"`
}

// A Kind says why a mention is left.
type Kind string

// The kinds.
const (
	// OutOfReach is the network's own, at a place that neither a variable nor an override may change.
	OutOfReach Kind = "out-of-reach"
	// Doubtful lies in the old subnet, and is nothing that the project has fixed.
	Doubtful Kind = "doubtful"
	// Wider holds the old subnet and not the new.
	Wider Kind = "wider"
)

// maxSearched bounds the files in mounted folders, which may be a database's or a whole source tree.
const maxSearched = 20_000

// comment matches a line of an env file or a Compose file that is one, without its end.
var comment = regexp.MustCompile(`(?m)^[ \t]*#.*`)

func (p *planner) listLeft(model compose.Model) {
	search := p.newSearch()
	p.leftAt = map[string]int{}
	for v := range valuesIn(model.Settings) {
		place := v.path.String()
		if v.path.startsWith("services", "*", "environment", "*") { // An env_file gives it to many.
			place = "the variable " + v.path[3]
		}
		for _, m := range search.in(v.text) {
			p.leave(m, place)
		}
	}

	source := p.Fixed.Source
	for _, path := range source.EnvFiles {
		p.searchFile(search, path, comment.ReplaceAll(p.contentOf(path), nil))
	}
	own := slices.Concat(source.Files, source.EnvFiles, model.EnvFiles)
	p.searchMounted(search, model.Mounted, own)
	p.noteOverruled(slices.Concat(p.original.Source.Files, model.EnvFiles))
	p.listReferences()
	for _, why := range model.Unread {
		p.Notes = append(p.Notes, "an env_file was not looked at: "+why)
	}
}

func (p *planner) leave(m Mention, place string) {
	i, known := p.leftAt[m.Written]
	if !known {
		i = len(p.Left)
		p.Left = append(p.Left, m)
		p.leftAt[m.Written] = i
	}
	if !slices.Contains(p.Left[i].Places, place) {
		p.Left[i].Places = append(p.Left[i].Places, place)
	}
}

// contentOf returns a file as the plan leaves it. One that cannot be read has been reported already.
func (p *planner) contentOf(path string) []byte {
	if i := slices.IndexFunc(p.Files, func(f File) bool { return f.Path == path }); i >= 0 {
		return p.Files[i].content
	}
	content, _ := file.Read(path)
	return content
}

// noteOverruled names the project's own files in which the override makes old addresses void.
func (p *planner) noteOverruled(paths []string) {
	var names []string
	for _, path := range paths {
		if _, changes := p.shifter.shift(string(comment.ReplaceAll(p.contentOf(path), nil)), ""); len(changes) > 0 {
			names = append(names, p.short(path))
		}
	}
	if len(names) > 0 && slices.ContainsFunc(p.Files, func(f File) bool { return f.isOverride }) {
		p.Notes = append(p.Notes, fmt.Sprintf("the old addresses stay in %s, where the override takes their place", text.And(names)))
	}
}

// listReferences adds the references of the host: its firewall, and the containers of other projects.
func (p *planner) listReferences() {
	list, search := p.host.References(), p.newSearch()
	list.References = slices.DeleteFunc(list.References, func(r references.Reference) bool { return r.Project == p.original.Name })
	for _, o := range p.shifter {
		change := references.Change{Old: references.Singles(shifter{o}.addresses()...), New: []netip.Prefix{o.To}}
		for _, m := range list.LeftBehindBy(change) {
			written := m.Written.String()
			if m.Written.IsSingleIP() {
				written = m.Written.Addr().String()
			}
			for _, left := range search.in(written) {
				p.leave(left, m.Place)
			}
		}
	}
	for _, why := range list.Unread {
		p.Notes = append(p.Notes, "not all places on this host that may name the old subnet were looked at: "+why)
	}
}

// A search finds the old subnets in text.
type search struct {
	shifter shifter
	// stems matches the first three parts of an old /24 without the fourth, as a script or a pattern has them.
	stems map[Move]*regexp.Regexp
	// hints holds texts of which each mention has one.
	hints [][]byte
}

func (p *planner) newSearch() search {
	s := search{shifter: p.shifter, stems: map[Move]*regexp.Regexp{}}
	for _, m := range p.Moves {
		first := m.From.Addr().String()
		if m.From.Addr().Is6() {
			head := first[:strings.Index(first, ":")+1]
			s.hints = append(s.hints, []byte(head), []byte(strings.ToUpper(head)))
			continue
		}
		head, _, _ := strings.Cut(first, ".")
		s.hints = append(s.hints, []byte(head))
		if m.From.Bits() >= 24 {
			stem := strings.ReplaceAll(firstParts(m.From), ".", `\\?\.`)
			s.stems[m] = regexp.MustCompile(`(?:^|[^\d.])(` + stem + `)(?:$|[^\d.]|\.$|\.\D)`)
		}
	}
	return s
}

// firstParts returns an IPv4 subnet's address without its last part.
func firstParts(subnet netip.Prefix) string {
	first := subnet.Addr().String()
	return first[:strings.LastIndex(first, ".")]
}

func (s search) in(text string) (found []Mention) {
	mentions := references.MentionsIn(text)
	for _, m := range mentions {
		if kind, becomes := s.judge(m, mentions); kind != "" {
			found = append(found, Mention{Kind: kind, Written: text[m.Start:m.End], Becomes: becomes})
		}
	}
	for _, o := range s.shifter {
		if stem := s.stems[o.Move]; stem != nil && stem.MatchString(text) {
			found = append(found, Mention{Kind: Doubtful, Written: stem.FindStringSubmatch(text)[1], Becomes: firstParts(o.To)})
		}
	}
	return found
}

// judge returns no kind for a mention that the moves do not bear on. Beside holds all mentions of the same text.
func (s search) judge(m references.Mention, beside []references.Mention) (_ Kind, becomes string) {
	if replacement, isOwn := s.shifter.replacement(m); isOwn {
		return OutOfReach, replacement
	}
	for _, o := range s.shifter {
		holdsNew := func(other references.Mention) bool { return cidr.Covers(other.Written, o.To) }
		switch {
		case cidr.Covers(o.From, m.Written) && m.HasLength:
			return Doubtful, netip.PrefixFrom(o.Addr(m.Written.Addr()), m.Written.Bits()).String()
		case cidr.Covers(o.From, m.Written):
			return Doubtful, o.Addr(m.Written.Addr()).String()
		case cidr.Covers(m.Written, o.From) && !slices.ContainsFunc(beside, holdsNew):
			return Wider, o.To.String()
		}
	}
	return "", ""
}

// searchMounted searches files wherever they are, and folders inside the project. One outside may be the host's whole disk.
func (p *planner) searchMounted(s search, mounted, skipped []string) {
	var unsearched []string
	seen := map[string]bool{}
	for _, path := range skipped {
		seen[canonical(path)] = true
	}
	for _, root := range mounted {
		root = canonical(root)
		if info, err := os.Stat(root); err == nil && info.IsDir() && !filepath.IsLocal(p.short(root)) {
			unsearched = append(unsearched, root)
			continue
		}
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			switch {
			case os.IsNotExist(err): // Docker makes a folder that is missing.
			case err != nil:
				unsearched = append(unsearched, p.short(path))
			case len(seen) > maxSearched:
				unsearched = append(unsearched, p.short(root))
				return fs.SkipAll
			case entry.IsDir() && (seen[path] || entry.Name() == ".git"):
				return fs.SkipDir
			case entry.Type().IsRegular() && !seen[path] && !p.searchMountedFile(s, path):
				unsearched = append(unsearched, p.short(path))
			}
			seen[path] = true
			return nil
		})
	}
	if len(unsearched) > 0 {
		p.Notes = append(p.Notes,
			"not searched, for being outside the project, over 1 MiB or closed to this user: "+text.Some(slices.Compact(unsearched)))
	}
}

// searchMountedFile reports whether it could. A file with no size is empty or the kernel's, and a read
// of that may never end.
func (p *planner) searchMountedFile(s search, path string) bool {
	if info, err := os.Stat(path); err == nil && info.Size() == 0 {
		return true
	}
	content, err := file.Read(path)
	if isText := !bytes.Contains(content, []byte{0}); isText {
		p.searchFile(s, path, content)
	}
	return err == nil
}

// searchFile names the first line that has each mention.
func (p *planner) searchFile(s search, path string, content []byte) {
	said, number := map[string]bool{}, 0
	for line := range bytes.Lines(content) {
		number++
		if !slices.ContainsFunc(s.hints, func(hint []byte) bool { return bytes.Contains(line, hint) }) {
			continue
		}
		for _, m := range s.in(string(line)) {
			if !said[m.Written] {
				said[m.Written] = true
				p.leave(m, fmt.Sprintf("%s:%d", p.short(path), number))
			}
		}
	}
}

func canonical(path string) string {
	path, _ = filepath.Abs(path) // With no working directory, the project would not have loaded.
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}

// short returns a path from the project's directory, if it is in there.
func (p *planner) short(path string) string {
	if relative, err := filepath.Rel(canonical(p.original.Source.Dir), canonical(path)); err == nil && filepath.IsLocal(relative) {
		return relative
	}
	return path
}
