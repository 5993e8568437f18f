package dockerd

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
)

// A document is the text of a daemon.json, with all its white space. An edit leaves the rest of the text as it is.
type document struct {
	root   hujson.Value
	object *hujson.Object
}

// parseDocument takes a JSON object, or a blank text.
func parseDocument(text []byte) document {
	if len(bytes.TrimSpace(text)) == 0 {
		text = []byte("{}\n")
	}
	root := parseValue(bytes.Clone(text))
	object, _ := root.Value.(*hujson.Object)
	return document{root, object}
}

// parseValue takes only what encoding/json has read or written.
func parseValue(text []byte) hujson.Value {
	value, _ := hujson.Parse(text)
	return value
}

func spellingOf(value hujson.Value) []byte {
	return hujson.Value{Value: value.Value}.Pack()
}

// member returns the member of a key, which it adds at the end if there is none.
// Of several members with one key, the last counts.
func (d document) member(key string) *hujson.ObjectMember {
	for i, m := range slices.Backward(d.object.Members) {
		if keyOf(m) == key {
			return &d.object.Members[i]
		}
	}
	added := hujson.ObjectMember{Name: hujson.Value{Value: hujson.String(key)}, Value: hujson.Value{Value: hujson.Literal("null")}}
	if len(d.object.Members) == 0 {
		added.Name.BeforeExtra = hujson.Extra("\n  ")
		added.Value.BeforeExtra = hujson.Extra(" ")
		d.object.AfterExtra = hujson.Extra("\n")
	} else {
		sibling := d.object.Members[len(d.object.Members)-1]
		added.Name.BeforeExtra = hujson.Extra(cmp.Or(lineStartOf(sibling.Name), spaceOf(sibling)))
		added.Name.AfterExtra = sibling.Name.AfterExtra
		added.Value.BeforeExtra = hujson.Extra(spaceOf(sibling))
	}
	d.object.Members = append(d.object.Members, added)
	return &d.object.Members[len(d.object.Members)-1]
}

func keyOf(m hujson.ObjectMember) string {
	name, _ := m.Name.Value.(hujson.Literal)
	return name.String()
}

// remove takes out each member of a key.
func (d document) remove(key string) {
	if len(d.object.Members) == 0 {
		return
	}
	opening := d.object.Members[0].Name.BeforeExtra
	members := slices.DeleteFunc(d.object.Members, func(m hujson.ObjectMember) bool { return keyOf(m) == key })
	d.object.Members = members
	if len(members) == 0 {
		d.object.AfterExtra = nil
		return
	}
	members[0].Name.BeforeExtra = opening
	members[len(members)-1].Value.AfterExtra = nil // Anything there would bring a trailing comma.
}

// set gives a key a value, laid out like the text around it.
func (d document) set(key string, value json.RawMessage) {
	m := d.member(key)
	lineStart := lineStartOf(m.Name)
	s := style{lineStart: lineStart, indent: strings.TrimLeft(lineStart, "\r\n"), space: spaceOf(*m)}
	old, _ := m.Value.Value.(*hujson.Array)
	next, _ := parseValue(value).Value.(*hujson.Array)
	if old == nil || next == nil || len(old.Elements) == 0 || len(next.Elements) == 0 {
		m.Value.Value = s.layOut(value)
		return
	}
	old.Elements = s.layOutElements(old.Elements, next.Elements)
}

// A style says how new values are laid out.
type style struct {
	// lineStart is the line break and the indentation before the value's first line. Without it, the value takes one line.
	lineStart string
	// indent is one level of indentation, and space is what follows a colon or a comma within a line.
	indent, space string
}

// lineStartOf returns the line break and the indentation before a value, if that starts a line.
func lineStartOf(value hujson.Value) string {
	before := string(value.BeforeExtra)
	lineFeed := strings.LastIndex(before, "\n")
	if lineFeed < 0 {
		return ""
	}
	return before[len(strings.TrimSuffix(before[:lineFeed], "\r")):]
}

func spaceOf(m hujson.ObjectMember) string {
	if len(m.Value.BeforeExtra) == 0 {
		return ""
	}
	return " "
}

func (s style) layOut(value json.RawMessage) hujson.ValueTrimmed {
	breaks := strings.NewReplacer("\n", s.lineStart)
	if s.lineStart == "" {
		s.indent = ""
		breaks = strings.NewReplacer(",\n", ","+s.space, "\n", "", `": `, `":`+s.space)
	}
	var indented bytes.Buffer
	_ = json.Indent(&indented, value, "", s.indent) // The value is valid.
	return parseValue([]byte(breaks.Replace(indented.String()))).Value
}

// layOutElements returns a list's next elements.
// The elements that it had before keep their spelling, and the others follow its last.
func (s style) layOutElements(old, next []hujson.Value) []hujson.Value {
	model := old[len(old)-1]
	gap := cmp.Or(lineStartOf(model), s.space)
	s.lineStart = ""
	if bytes.Contains(spellingOf(model), []byte("\n")) {
		s.lineStart = lineStartOf(model)
	}
	var elements []hujson.Value
	for _, wanted := range next {
		element := hujson.Value{BeforeExtra: hujson.Extra(gap), Value: s.layOut(spellingOf(wanted))}
		if i := slices.IndexFunc(old, func(v hujson.Value) bool { return same(spellingOf(v), spellingOf(wanted)) }); i >= 0 {
			element.Value = old[i].Value
		}
		if len(elements) < len(old) {
			element.BeforeExtra = old[len(elements)].BeforeExtra
		}
		elements = append(elements, element)
	}
	return elements
}
