package repin

import (
	"iter"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// A path is the keys that lead to a setting, such as services, web, dns. The items of a list share the list's.
type path []string

func (p path) String() string {
	return strings.Join(p, ".")
}

// startsWith takes * for any one key.
func (p path) startsWith(keys ...string) bool {
	return len(p) >= len(keys) && slices.EqualFunc(p[:len(keys)], keys, func(key, want string) bool { return want == "*" || key == want })
}

func (p path) to(key string) path {
	return append(slices.Clip(p), key)
}

// A value is a text in a project's settings.
type value struct {
	path path
	text string
}

// valuesIn yields them all, in the order of the settings.
func valuesIn(settings *yaml.Node) iter.Seq[value] {
	return func(yield func(value) bool) { walk(settings, nil, yield) }
}

func walk(node *yaml.Node, at path, yield func(value) bool) (goOn bool) {
	switch node.Kind {
	case yaml.ScalarNode:
		return yield(value{at, node.Value})
	case yaml.MappingNode:
		for entry := range slices.Chunk(node.Content, 2) {
			if !walk(entry[1], at.to(entry[0].Value), yield) {
				return false
			}
		}
		return true
	}
	return !slices.ContainsFunc(node.Content, func(item *yaml.Node) bool { return !walk(item, at, yield) })
}
