package pickle

import (
	"slices"
	"strings"

	"depickle/core/internal/tree"
)

// python2 gives today's names for modules that protocol 2 spells the old way.
var python2 = strings.NewReplacer("__builtin__.", "builtins.", "copy_reg.", "copyreg.")

// modern returns a global's name in Python 3.
func modern(class string) string {
	if strings.HasPrefix(class, "__builtin__.") || strings.HasPrefix(class, "copy_reg.") {
		return python2.Replace(class)
	}
	return class
}

// builtin builds the plain data that the standard library pickles as calls.
func (m *machine) builtin(class string, args []tree.Node) tree.Node {
	first := Arg(args, 0)
	switch modern(class) {
	case "collections.OrderedDict", "collections.Counter", "builtins.dict":
		return m.dict(class, first)
	case "collections.defaultdict":
		return m.dict(class, Arg(args, 1))
	case "builtins.set", "builtins.frozenset":
		return m.sequence(tree.Set, first)
	case "builtins.list", "collections.deque":
		return m.sequence(tree.List, first)
	case "builtins.tuple", "torch.Size":
		return m.sequence(tree.Tuple, first)
	case "_codecs.encode", "builtins.bytearray", "builtins.bytes":
		return m.bytes(args)
	case "datetime.datetime":
		return datetime(class, args)
	case "copyreg._reconstructor":
		return m.reconstruct(first, Arg(args, 2))
	case "torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type", "torch.tensor._rebuild_from_type":
		return m.indirect(class, args)
	}
	return tree.Node{}
}

// Arg returns an argument, or an absent node if there are too few.
func Arg(args []tree.Node, i int) tree.Node {
	if i < len(args) {
		return args[i]
	}
	return tree.Node{}
}

func isSequence(n tree.Node) bool {
	return n.Kind() == tree.List || n.Kind() == tree.Tuple || n.Kind() == tree.Set
}

// copyCost is what one element of a copied container counts against the budget.
const copyCost = 4

func (m *machine) sequence(kind tree.Kind, from tree.Node) tree.Node {
	switch {
	case !from.Exists():
		return tree.Sequence(kind)
	case kind == tree.Tuple && from.Kind() == tree.Tuple: // It cannot change, so it needs no copy.
		return from
	case !isSequence(from) || !m.spend(copyCost*from.Len()):
		return tree.Node{}
	}
	return tree.Of(&tree.Container{Kind: kind, Items: slices.Clone(tree.Unwrap(from).Items)})
}

// dict takes a dict, or the list of pairs that Python 2 writes for an OrderedDict.
func (m *machine) dict(class string, from tree.Node) tree.Node {
	if from.Exists() && from.Kind() != tree.Dict && !isSequence(from) || !m.spend(2*copyCost*from.Len()) {
		return tree.Node{}
	}
	dict := &tree.Container{Kind: tree.Dict, Class: class}
	for key, value := range from.Children() {
		if from.Kind() != tree.Dict {
			if !isSequence(value) || value.Len() != 2 {
				return tree.Node{}
			}
			key, value = value.At(0), value.At(1)
		}
		dict.Put(key, value)
	}
	return tree.Of(dict)
}

// bytes undoes protocol 2's spelling of bytes as Latin-1 text.
func (m *machine) bytes(args []tree.Node) tree.Node {
	switch {
	case len(args) == 0:
		return tree.Of(tree.ByteString(""))
	case len(args) == 1 && args[0].Kind() == tree.Bytes:
		return args[0]
	}
	text, ok := args[0].Text()
	encoding, _ := Arg(args, 1).Text()
	const bytesPerElement = 64
	if !ok || encoding != "latin1" && encoding != "latin-1" || !m.spend(len(text)/bytesPerElement) {
		return tree.Node{}
	}
	var data strings.Builder
	data.Grow(len(text))
	for _, r := range text {
		if r > 0xFF {
			return tree.Node{}
		}
		data.WriteByte(byte(r))
	}
	return tree.Of(tree.ByteString(data.String()))
}

// datetime unpacks the ten bytes that a datetime is pickled as into its constructor's arguments.
func datetime(class string, args []tree.Node) tree.Node {
	packed, _ := Arg(args, 0).Text()
	if len(packed) != 10 {
		return tree.Node{}
	}
	fields := []tree.Node{tree.Of(int(packed[0])<<8 | int(packed[1])), tree.Of(int(packed[2] & 0x7F))}
	for _, field := range []byte(packed[3:7]) {
		fields = append(fields, tree.Of(int(field)))
	}
	fields = append(fields, tree.Of(int(packed[7])<<16|int(packed[8])<<8|int(packed[9])))
	return tree.Of(&tree.Container{Kind: tree.Object, Class: class, Args: append(fields, args[1:min(len(args), 2)]...)})
}

// reconstruct is how protocols 0 and 1 make an instance, from its base class's value if any.
func (m *machine) reconstruct(class, base tree.Node) tree.Node {
	if class.Kind() != tree.Global {
		return tree.Node{}
	}
	object := &tree.Container{Kind: tree.Object, Class: class.Class()}
	if base.Kind() == tree.Dict && m.spend(2*copyCost*base.Len()) {
		for key, value := range base.Children() {
			object.Put(key, value)
		}
	} else if base.IsSet() {
		object.Args = []tree.Node{base}
	}
	m.log.call(class, object.Args, tree.Of(object))
	return tree.Of(object)
}

// indirect follows a function that calls its first argument with its third, so
// that the inner call is logged like any other. The dialect gets that call's result
// in the function's place.
func (m *machine) indirect(class string, args []tree.Node) tree.Node {
	if len(args) < 3 || !isSequence(args[2]) || m.nesting == tree.MaxDepth || !m.spend(args[2].Len()) {
		return tree.Node{}
	}
	m.nesting++
	defer func() { m.nesting-- }()
	var innerArgs []tree.Node
	for _, arg := range args[2].Children() {
		innerArgs = append(innerArgs, arg)
	}
	inner := m.call(args[0], innerArgs)
	return m.dialect.Call(class, append([]tree.Node{inner}, args[1:]...))
}
