package pickle

import (
	"errors"
	"slices"
	"strings"

	"github.com/nlpodyssey/gopickle/types"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// A machine builds tree nodes for gopickle. Its stack holds numbers, strings, None and
// tuples in gopickle's own types, and everything else in boxes.
type machine struct {
	dialect Dialect
	log     *Log
	err     error // the first fault; several of gopickle's hooks cannot return one

	shared  map[*types.Tuple]tree.Node // tuples that are used twice are converted once
	sizes   map[[4]int]tree.Node       // the short tuples of counts that were met first: most shapes and strides recur
	work    int                        // elements copied, which one reference to a long list can multiply
	repeats int                        // references to tensors and containers, past and to come
	nesting int                        // of calls made by calls
}

func (m *machine) fail(err error) {
	if m.err == nil {
		m.err = err
	}
}

// spend reports whether n more elements may be copied.
func (m *machine) spend(n int) bool {
	if m.work += n; m.work > maxCost {
		m.fail(tree.TooLarge("its pickle copies the same objects over and over"))
	}
	return m.err == nil
}

func (m *machine) node(value any) tree.Node { return m.nested(value, 0) }

func (m *machine) nested(value any, depth int) tree.Node {
	switch value := value.(type) {
	case *box:
		return value.node
	case *types.Tuple:
		size, isSize := asSize(*value)
		if isSize && m.sizes[size].Exists() {
			return m.sizes[size]
		}
		converted, shared := m.shared[value]
		if converted.Exists() {
			return converted
		}
		if depth > tree.MaxDepth {
			m.fail(tree.TooLarge("it nests more than %d levels deep", tree.MaxDepth))
			return tree.Of(nil)
		}
		tuple := &tree.Container{Kind: tree.Tuple, Items: make([]tree.Item, len(*value))}
		for i, element := range *value {
			tuple.Items[i].Value = m.nested(element, depth+1)
			if m.err != nil {
				break
			}
		}
		if shared {
			m.shared[value] = tree.Of(tuple)
		}
		if isSize && len(m.sizes) < mostSizes {
			m.sizes[size] = tree.Of(tuple)
		}
		return tree.Of(tuple)
	}
	return tree.Of(value)
}

const mostSizes = 1 << 14

// asSize returns a key for a tuple of one to four counts.
func asSize(tuple types.Tuple) (key [4]int, ok bool) {
	if len(tuple) == 0 || len(tuple) > len(key) {
		return key, false
	}
	for i, element := range tuple {
		n, isInt := element.(int)
		if !isInt || n < 0 {
			return key, false
		}
		key[i] = n + 1
	}
	return key, true
}

func (m *machine) nodes(values []any) []tree.Node {
	if !m.spend(len(values)) {
		return nil
	}
	nodes := make([]tree.Node, len(values))
	for i, value := range values {
		nodes[i] = m.node(value)
	}
	return nodes
}

// share notes that the top of the stack will be used so many more times. Counting
// them now refuses a tensor that is listed millions of times before the list is built.
func (m *machine) share(top any, uses int) (any, error) {
	switch top := top.(type) {
	case *types.Tuple:
		if !m.shared[top].Exists() {
			m.shared[top] = tree.Node{}
		}
		m.repeats += uses
	case *box:
		if kind := top.node.Kind(); kind == tree.Tensor || tree.Unwrap(top.node) != nil && kind != tree.Global {
			m.repeats += uses
		} else if kind == tree.Global {
			m.log.reuse(top.node, uses)
		}
	}
	if m.repeats > maxRepeats {
		m.fail(tree.TooLarge("its pickle repeats its tensors and containers more than %s times", human.Int(maxRepeats)))
	}
	return top, m.err
}

func (m *machine) global(module, name string) tree.Node {
	if len(m.log.entries) >= maxGlobals {
		m.fail(tree.TooLarge("its pickle names more than %s classes and functions", human.Int(maxGlobals)))
	}
	return m.log.mention(module, name)
}

// namedGlobal takes a module and a name, each on its line.
func (m *machine) namedGlobal(lines string) tree.Node {
	module, name, _ := strings.Cut(lines, "\n")
	return m.global(module, name)
}

func (m *machine) stackGlobal(top any) (any, error) {
	pair := m.node(top)
	module, isText := pair.At(0).Text()
	name, alsoText := pair.At(1).Text()
	if !isText || !alsoText {
		return nil, errors.New("it names a global that is only known once the file runs")
	}
	return m.box(m.global(module, name)), nil
}

// collect makes a list, frozenset or dict of the elements above a mark.
func (m *machine) collect(opcode byte, top any) (any, error) {
	if opcode == opDict {
		return m.setItems(&types.Tuple{m.box(tree.Of(tree.NewDict())), top})
	}
	kind := tree.List
	if opcode == opFrozenSet {
		kind = tree.Set
	}
	return m.box(tree.Sequence(kind, m.nodes(*top.(*types.Tuple))...)), m.err
}

// setItems takes a dict and a tuple of alternating keys and values.
func (m *machine) setItems(top any) (any, error) {
	operands := *top.(*types.Tuple)
	dict, isBox := operands[0].(*box)
	elements := *operands[1].(*types.Tuple)
	if !isBox || len(elements)%2 != 0 {
		return nil, errors.New("a dict's keys and values do not pair up")
	}
	if c := tree.Unwrap(dict.node); c != nil && c.Items == nil {
		c.Items = make([]tree.Item, 0, len(elements)/2)
	}
	for pair := range slices.Chunk(elements, 2) {
		dict.Set(pair[0], pair[1])
	}
	return dict, m.err
}

func (m *machine) persistent(top any) (any, error) {
	node, err := m.dialect.Persistent(m.node(top))
	return m.box(node), err
}

// call stands in for calling something.
func (m *machine) call(callee tree.Node, args []tree.Node) tree.Node {
	var result tree.Node
	class := callee.Class()
	if callee.Kind() == tree.Global {
		if result = m.builtin(class, args); !result.Exists() {
			result = m.dialect.Call(class, args)
		}
	} else {
		class, args = "call", append([]tree.Node{callee}, args...)
	}
	if !result.Exists() {
		result = tree.Of(&tree.Container{Kind: tree.Object, Class: class, Args: args})
	}
	m.log.call(callee, args, result)
	if object := tree.Unwrap(result); object != nil && object.State.Exists() {
		m.built(object)
	}
	return result
}

// built shows the dialect an object that has its state.
func (m *machine) built(object *tree.Container) {
	if object.Kind == tree.Object && object.Payload == nil && m.spend(object.State.Len()) {
		m.spend(2 * copyCost * m.dialect.Built(object))
	}
}

// A box carries a node through gopickle, and answers each of its hooks.
type box struct {
	machine *machine
	node    tree.Node
}

func (m *machine) box(node tree.Node) *box { return &box{machine: m, node: node} }

func (b *box) Call(args ...any) (any, error) {
	m := b.machine
	nodes := m.nodes(args)
	if m.err != nil {
		return nil, m.err
	}
	return m.box(m.call(b.node, nodes)), m.err
}

func (b *box) PyNew(args ...any) (any, error) { return b.Call(args...) }

func (b *box) Set(key, value any) {
	b.container(tree.Dict).Put(b.machine.node(key), b.machine.node(value))
}

func (b *box) Append(value any) { b.container(tree.List).Append(b.machine.node(value)) }

func (b *box) Add(value any) { b.container(tree.Set).Append(b.machine.node(value)) }

func (b *box) PySetState(state any) error {
	object := b.container(tree.Dict)
	if state := b.machine.node(state); state != b.node { // A dict can be its own __dict__.
		object.State = state
		b.machine.built(object)
	}
	return b.machine.err
}

// container returns the boxed container if it is of the kind or is an object.
// Changing anything else, a tensor above all, would make what we show differ from
// what Python loads, so that is a fault.
func (b *box) container(kind tree.Kind) *tree.Container {
	c := tree.Unwrap(b.node)
	switch {
	case c != nil && c.Kind == tree.Global:
		b.machine.log.tamper(b.node)
		return &tree.Container{}
	case c != nil && (c.Kind == kind || c.Kind == tree.Object):
		return c
	}
	b.machine.fail(errors.New("it changes a " + string(b.node.Kind()) + " in a way that no pickler writes"))
	return &tree.Container{}
}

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
