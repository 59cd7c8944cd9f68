package tree

import (
	"go.yaml.in/yaml/v3"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file reads a small YAML file of settings as an inert tree.

// maxYAMLSize is far above any trainer's settings. docs/formats.md lists it.
const maxYAMLSize = 1 << 20

// ReadYAML parses a file in UTF-8 or UTF-16. An alias is the same node as its anchor, so nothing is expanded.
func ReadYAML(file source.File) (Node, error) {
	if file.Size > maxYAMLSize {
		return Node{}, TooLarge("%s is YAML of more than %d MiB", file.Name, maxYAMLSize>>20)
	}
	data, err := file.Head(file.Size)
	if err != nil {
		return Node{}, err
	}
	var document yaml.Node
	if err := yaml.Unmarshal(data, &document); err != nil {
		return Node{}, diag.Errorf("bad-yaml", "Correct that, or get the file again.",
			"%s is not valid %s", file.Name, human.Clip(human.Printable(err.Error()), 200))
	}
	if len(document.Content) == 0 {
		return Of(nil), nil
	}
	return anchors{}.convert(document.Content[0]), nil
}

// anchors holds the nodes that are finished. An alias of one that is not, and so contains it, is absent.
type anchors map[*yaml.Node]Node

func (a anchors) convert(node *yaml.Node) (value Node) {
	switch node.Kind {
	case yaml.AliasNode:
		return a[node.Alias]
	case yaml.MappingNode:
		dict := NewDict()
		for i := 0; i+1 < len(node.Content); i += 2 {
			dict.Put(node.Content[i].Value, a.convert(node.Content[i+1]))
		}
		value = Of(dict)
	case yaml.SequenceNode:
		items := make([]Node, len(node.Content))
		for i, item := range node.Content {
			items[i] = a.convert(item)
		}
		value = Sequence(List, items...)
	default:
		value = scalar(node)
	}
	a[node] = value
	return value
}

func scalar(node *yaml.Node) Node {
	var value any
	if node.Decode(&value) == nil {
		switch value.(type) {
		case nil, bool, int, float64:
			return Of(value)
		}
	}
	return Of(node.Value)
}
