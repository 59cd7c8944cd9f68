// Package pyyaml reads a small YAML file of settings as an inert tree.
package pyyaml

import (
	"go.yaml.in/yaml/v3"

	"depickle/core/finding"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// maxSize is far above any trainer's settings. docs/formats.md lists it.
const maxSize = 1 << 20

// Read parses a file in UTF-8 or UTF-16. An alias is the same node as its anchor, so nothing is expanded.
func Read(file source.File) (tree.Node, error) {
	if file.Size > maxSize {
		return tree.Node{}, tree.TooLarge("%s is YAML of more than %d MiB", file.Name, maxSize>>20)
	}
	data := make([]byte, file.Size)
	if err := file.Fill(data, 0); err != nil {
		return tree.Node{}, err
	}
	var document yaml.Node
	if err := yaml.Unmarshal(data, &document); err != nil {
		return tree.Node{}, finding.Problemf("bad-yaml", "Correct that, or get the file again.",
			"%s is not valid %s", file.Name, human.Clip(human.Printable(err.Error()), 200))
	}
	if len(document.Content) == 0 {
		return tree.Of(nil), nil
	}
	return anchors{}.convert(document.Content[0]), nil
}

// anchors holds the nodes that are finished. An alias of one that is not, and so contains it, is absent.
type anchors map[*yaml.Node]tree.Node

func (a anchors) convert(node *yaml.Node) (value tree.Node) {
	switch node.Kind {
	case yaml.AliasNode:
		return a[node.Alias]
	case yaml.MappingNode:
		dict := tree.NewDict()
		for i := 0; i+1 < len(node.Content); i += 2 {
			dict.Put(node.Content[i].Value, a.convert(node.Content[i+1]))
		}
		value = tree.Of(dict)
	case yaml.SequenceNode:
		items := make([]tree.Node, len(node.Content))
		for i, item := range node.Content {
			items[i] = a.convert(item)
		}
		value = tree.Sequence(tree.List, items...)
	default:
		value = scalar(node)
	}
	a[node] = value
	return value
}

func scalar(node *yaml.Node) tree.Node {
	var value any
	if node.Decode(&value) == nil {
		switch value.(type) {
		case nil, bool, int, float64:
			return tree.Of(value)
		}
	}
	return tree.Of(node.Value)
}
