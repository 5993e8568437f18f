package repin

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"safe-ipam/internal/compose"
	"safe-ipam/internal/file"
	"safe-ipam/internal/text"
	"safe-ipam/ipam/codes"
)

// This file moves the rest with an override. An override is a YAML document of its own, also at the end
// of the user's file. Compose merges each document in turn, so the user's part stays as it is, byte for byte.

// header starts each such document.
const header = "# Added by 'safe-ipam check --fix'"

func (p *planner) addOverride(ctx context.Context) error {
	model, err := p.Fixed.Source.Model()
	if err != nil {
		return err
	}
	settings, changes := p.override(model)
	if len(changes) == 0 {
		return nil
	}
	if version := p.host.Compose(); version.LacksOverrideTag() {
		return codes.Refuse(codes.Declined,
			"this project needs an override file, and Compose %s cannot merge one that replaces a subnet, so nothing was changed; "+
				"upgrade to Compose %s or later, or make %s %s by hand", version, compose.FirstWithOverrideTag(), p.Moves[0].From,
			p.Moves[0].To)
	}

	source := p.original.Source
	models := []string{source.Files[0]}
	if slices.ContainsFunc(changes, func(c Change) bool { return strings.Contains(c.Place, ".environment.") }) {
		models = slices.Concat(models, source.EnvFiles, model.EnvFiles) // A value may hold a secret too.
	}
	f, err := openFile(overridePath(source.Files), models...)
	if err != nil {
		return err
	}
	document, err := p.document(settings)
	if err != nil {
		return err
	}
	if len(f.content) > 0 {
		document = "---\n" + document
	}
	f.appendLines(document)
	f.Changes = changes
	f.isOverride = true

	if p.Fixed, err = p.load(ctx, f); err != nil {
		return fmt.Errorf("an override cannot be added to %s, so nothing was changed; see that it is YAML in UTF-8: %w", f.Path, err)
	}
	p.Files = append(p.Files, f)
	return p.seeThatComposeReads(f.Path)
}

func (p *planner) document(settings *yaml.Node) (string, error) {
	var document bytes.Buffer
	fmt.Fprintln(&document, header+". Delete this document to undo that.")
	for _, m := range p.Moves {
		fmt.Fprintf(&document, "# %s does not fit this host, and has become %s.\n", m.From, m.To)
	}
	encoder := yaml.NewEncoder(&document)
	encoder.SetIndent(2)
	if err := encoder.Encode(settings); err != nil {
		return "", err
	}
	err := encoder.Close()
	return document.String(), err
}

// override returns the settings that have an address to shift, with that shifted.
func (p *planner) override(model compose.Model) (_ *yaml.Node, changes []Change) {
	return p.changedPart(model.Settings, nil, &changes), changes
}

// changedPart returns nil if nothing changes. Compose adds one list to another, so a list is replaced as a whole.
func (p *planner) changedPart(node *yaml.Node, at path, changes *[]Change) *yaml.Node {
	if node.Kind != yaml.MappingNode {
		before := len(*changes)
		shifted := p.shifted(node, at, changes)
		if len(*changes) == before {
			return nil
		}
		if node.Kind == yaml.SequenceNode {
			shifted.Tag = "!override"
		}
		return shifted
	}
	part := &yaml.Node{Kind: yaml.MappingNode}
	for entry := range slices.Chunk(node.Content, 2) {
		if changed := p.changedPart(entry[1], at.to(entry[0].Value), changes); changed != nil {
			part.Content = append(part.Content, entry[0], changed)
		}
	}
	if len(part.Content) == 0 {
		return nil
	}
	return part
}

// shifted returns a copy of a setting, as a Compose file must spell it.
func (p *planner) shifted(node *yaml.Node, at path, changes *[]Change) *yaml.Node {
	copied := *node
	copied.Content = slices.Clone(node.Content)
	for i, child := range node.Content {
		switch {
		case node.Kind != yaml.MappingNode:
			copied.Content[i] = p.shifted(child, at, changes)
		case i%2 == 1:
			copied.Content[i] = p.shifted(child, at.to(node.Content[i-1].Value), changes)
		}
	}
	if node.Kind == yaml.ScalarNode {
		copied.Value = p.spell(value{at, node.Value}, changes)
	}
	return &copied
}

// spell keeps the variables of a value where it can, so that they still count, and no password is copied.
func (p *planner) spell(v value, changes *[]Change) string {
	shifter := p.shifter.at(v.path)
	shifted, made := shifter.shift(v.text, v.path.String())
	*changes = append(*changes, made...)

	templates := p.Fixed.Source.Templates
	asItem := v.path[len(v.path)-1] + "="
	template, isItem := strings.CutPrefix(templates[asItem+v.text], asItem)
	if !isItem {
		template = templates[v.text]
	}
	if template, same := shifter.shift(template, ""); template != "" && len(same) == len(made) && !hasAddressInDefault(shifter, template) {
		return template
	}
	return strings.ReplaceAll(shifted, "$", "$$")
}

// hasAddressInDefault reports whether a shifted template has its new address only where a variable overrules it.
func hasAddressInDefault(s shifter, template string) bool {
	for _, fallback := range compose.DefaultsIn(template) {
		if s.mentionsNew(fallback) {
			return true
		}
	}
	return false
}

// overridePath returns the last of a project's files if the file is an override, and else the name that Compose looks
// for beside it. A file of that name which the project is not using is someone else's.
func overridePath(files []string) string {
	last := files[len(files)-1]
	extension := filepath.Ext(last)
	base := strings.TrimSuffix(last, extension)
	if strings.HasSuffix(base, ".override") || isWhollyOurs(last) {
		return last
	}
	usual := base + ".override" + extension
	if _, err := os.Lstat(usual); err != nil || isWhollyOurs(usual) {
		return usual
	}
	return base + ".safe-ipam" + extension
}

func isWhollyOurs(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	content, _ := file.Read(path)
	return bytes.HasPrefix(content, []byte(header))
}

// Load is compose.Load with the override that an earlier fix has written, even if the options do not name that.
func Load(ctx context.Context, opts compose.Options) (_ *compose.Project, notes []string, _ error) {
	if slices.Contains(opts.Files, "-") {
		return nil, nil, codes.Refuse(codes.BadRequest,
			"--fix needs the project's files, and cannot change standard input; give them with -f FILE")
	}
	project, err := compose.Load(ctx, opts)
	if err != nil {
		return nil, nil, err
	}
	files := project.Source.Files
	earlier := overridePath(files)
	if slices.Contains(files, earlier) || !isWhollyOurs(earlier) {
		return project, nil, nil
	}
	opts.Files = append(slices.Clip(files), earlier)
	project, err = compose.Load(ctx, opts)
	return project, []string{giveToCompose(opts.Files)}, err
}

// seeThatComposeReads adds a new override to COMPOSE_FILE, or else says how to name it, unless Compose finds it by itself.
func (p *planner) seeThatComposeReads(override string) error {
	const variable = "COMPOSE_FILE"
	source := p.original.Source
	list := source.Variables[variable]
	switch {
	case slices.Contains(source.Files, override), len(source.Options.Files) == 0 && list == "":
		return nil
	case len(source.Options.Files) > 0 || !p.maySet(variable):
		p.Notes = append(p.Notes, giveToCompose(append(slices.Clip(source.Files), override)))
		return nil
	}

	// The override lies beside the list's last file, and so its entry is that one's with another name.
	separator := cmp.Or(source.Variables["COMPOSE_PATH_SEPARATOR"], ":")
	entries := strings.Split(list, separator)
	longer := list + separator + filepath.Join(filepath.Dir(entries[len(entries)-1]), filepath.Base(override))
	files, err := p.envFiles()
	for _, f := range files {
		at := slices.IndexFunc(p.Files, func(planned File) bool { return planned.Path == f.Path })
		if at < 0 {
			p.Files, at = append(p.Files, f), len(p.Files)
		}
		p.Files[at].editValues(func(name, value string) (string, []Change) {
			if name != variable || !strings.Contains(value, list) {
				return value, nil
			}
			override = ""
			return strings.Replace(value, list, longer, 1), []Change{{variable, list, longer}}
		})
	}
	p.Files = slices.DeleteFunc(p.Files, func(f File) bool { return len(f.Changes) == 0 })
	if override != "" {
		p.Notes = append(p.Notes, giveToCompose(append(slices.Clip(source.Files), override)))
	}
	return err
}

func giveToCompose(files []string) string {
	var flags []string
	for _, path := range files {
		flags = append(flags, "-f", text.ShellWord(path))
	}
	return "where you name the files to Compose, name the override too, and run: docker compose " + strings.Join(flags, " ") + " up -d"
}
