// Package tree is the inert form of Python data: what a pickle or a JSON file
// holds, with nothing run to build it.
package tree

import (
	"iter"
	"math"
	"math/big"
	"slices"
	"strconv"

	"depickle/core/internal/tensor"
)

// A Kind is a node's Python type.
type Kind string

// The kinds of node.
const (
	Absent Kind = ""
	None   Kind = "None"
	Bool   Kind = "bool"
	Int    Kind = "int"
	Float  Kind = "float"
	Text   Kind = "str"
	Bytes  Kind = "bytes"
	List   Kind = "list"
	Tuple  Kind = "tuple"
	Set    Kind = "set"
	Dict   Kind = "dict"
	Object Kind = "object" // an instance, or the result of a call that was not made
	Global Kind = "global" // a class or function itself
	Tensor Kind = "tensor" // or NumPy array
)

// A Node is one value. The zero Node is absent, and so is all that is asked of
// it, so lookups chain: root.Get("config", "n_head").Int().
//
// Nodes may form cycles, and a few bytes can hold 2^60 paths, so whatever
// recurses needs a bound on depth and on output.
type Node struct{ value any }

type none struct{}

// A ByteString is Python's bytes.
type ByteString string

// Of wraps nil, a bool, an int, an int64, a *big.Int, a float64, a string, a
// ByteString, a *Container or a *tensor.Tensor.
func Of(value any) Node {
	switch value := value.(type) {
	case nil:
		return Node{none{}}
	case Node:
		return value
	case int:
		return Node{int64(value)}
	}
	return Node{value}
}

// Kind returns the node's type.
func (n Node) Kind() Kind {
	switch value := n.value.(type) {
	case none:
		return None
	case bool:
		return Bool
	case int64, *big.Int:
		return Int
	case float64:
		return Float
	case string:
		return Text
	case ByteString:
		return Bytes
	case *tensor.Tensor:
		return Tensor
	case *Container:
		return value.Kind
	}
	return Absent
}

// Exists reports whether the node is there, even if it is None.
func (n Node) Exists() bool { return n.value != nil }

// IsSet reports whether the node is there and is not None.
func (n Node) IsSet() bool { return n.value != nil && n.value != none{} }

// Bool returns the value of a bool.
func (n Node) Bool() (value, ok bool) {
	value, ok = n.value.(bool)
	return value, ok
}

// Int returns the value of an int that fits 64 bits.
func (n Node) Int() (int64, bool) {
	value, ok := n.value.(int64)
	return value, ok
}

// Float returns the value of a float or an int.
func (n Node) Float() (float64, bool) {
	if value, ok := n.Int(); ok {
		return float64(value), true
	}
	value, ok := n.value.(float64)
	return value, ok
}

// Text returns the content of a str or of bytes. Python 2 does not tell them apart.
func (n Node) Text() (string, bool) {
	if value, ok := n.value.(ByteString); ok {
		return string(value), true
	}
	value, ok := n.value.(string)
	return value, ok
}

// Tensor returns the tensor or NumPy array, or nil.
func (n Node) Tensor() *tensor.Tensor {
	value := n.value
	if c := Unwrap(n); c != nil {
		value = c.Payload
	}
	t, _ := value.(*tensor.Tensor)
	return t
}

// Class returns "module.name" for an object or a global, and for a dict or tuple
// of a special class. Otherwise it is empty.
func (n Node) Class() string {
	if c := Unwrap(n); c != nil {
		return c.Class
	}
	return ""
}

// Get follows string keys of dicts and attributes of objects.
func (n Node) Get(keys ...string) Node {
	for _, key := range keys {
		n = Unwrap(n).get(key)
	}
	return n
}

// At returns element i of a list, tuple or set.
func (n Node) At(i int) Node {
	if c := Unwrap(n); c != nil && i >= 0 && i < len(c.Items) && !c.Items[i].Key.Exists() {
		return c.Items[i].Value
	}
	return Node{}
}

// Len counts the node's children.
func (n Node) Len() (count int) {
	if c := Unwrap(n); c != nil && c.Kind != Object {
		return len(c.Items)
	}
	for range Items(n) {
		count++
	}
	return count
}

// Children yields keys and values in their order: the entries of a dict, the
// attributes of an object, or the elements of a sequence under their indices.
func (n Node) Children() iter.Seq2[Node, Node] {
	return func(yield func(key, value Node) bool) {
		for item := range Items(n) {
			if !yield(item.Key, item.Value) {
				return
			}
		}
	}
}

// String spells the node as Python's str does, so a key gives its part of a
// path. Containers are clipped.
func (n Node) String() string {
	switch value := n.value.(type) {
	case string:
		return value
	case int64:
		return strconv.FormatInt(value, 10)
	}
	return Repr(n, 200)
}

// Ints returns a list or tuple of ints.
func Ints(n Node) ([]int64, bool) {
	values := IntsUpTo(n, math.MaxInt)
	return values, values != nil
}

// MaxDims bounds the dimensions of a tensor. docs/formats.md lists it.
const MaxDims = 64

// Dims returns a shape, or a number for each dimension of one. Of anything else it returns nil.
func Dims(n Node) tensor.Shape { return IntsUpTo(n, MaxDims) }

// IntsUpTo returns a list or tuple of at most so many ints, or nil.
func IntsUpTo(n Node, most int) []int64 {
	c := Unwrap(n)
	if c == nil || c.Kind != List && c.Kind != Tuple || len(c.Items) > most {
		return nil
	}
	values := make([]int64, len(c.Items))
	for i, item := range c.Items {
		var ok bool
		if values[i], ok = item.Value.Int(); !ok {
			return nil
		}
	}
	return values
}

// A Container is any node that has parts. Readers build it; once a file is open
// it does not change.
type Container struct {
	Kind  Kind
	Class string
	Items []Item
	Args  []Node // what an object's class was called with
	State Node   // what the pickle would pass to __setstate__
	// Payload is what a reader made of the object, such as a tensor or a storage.
	Payload any

	index *index // of Items, once there are many
}

// An index gives each key's place, counting from 1. It keeps strings apart, because nearly all keys are, and a map of them is several times faster.
type index struct {
	texts  map[string]int
	others map[any]int
}

// An Item is an entry of a dict or, without a key, an element of a sequence.
type Item struct {
	Key, Value Node
	Unsaved    bool // an attribute of a module that its state_dict() leaves out
}

const scanUpTo = 16

// Unwrap returns the container behind a node, or nil.
func Unwrap(n Node) *Container {
	c, _ := n.value.(*Container)
	return c
}

// NewDict returns an empty dict.
func NewDict() *Container { return &Container{Kind: Dict} }

// Copy returns a dict of the node's children that can be changed freely.
func Copy(n Node) *Container {
	dict := NewDict()
	for item := range Items(n) {
		dict.PutItem(item)
	}
	return dict
}

// Sequence returns a list, tuple or set of the values.
func Sequence(kind Kind, values ...Node) Node {
	c := &Container{Kind: kind, Items: make([]Item, len(values))}
	for i, value := range values {
		c.Items[i].Value = value
	}
	return Of(c)
}

// Append adds an element to a sequence.
func (c *Container) Append(value Node) { c.Items = append(c.Items, Item{Value: value}) }

// Put sets a key, which keeps its place if it is there already. Both go through [Of].
func (c *Container) Put(key, value any) { c.PutItem(Item{Key: Of(key), Value: Of(value)}) }

// PutItem is Put for a whole item. One without a key is appended.
func (c *Container) PutItem(item Item) {
	if i := c.find(item.Key); i >= 0 {
		c.Items[i] = item
		return
	}
	c.Items = append(c.Items, item)
	if c.index != nil {
		c.note(len(c.Items) - 1)
	} else if len(c.Items) > scanUpTo && item.Key.Exists() {
		c.index = &index{map[string]int{}, map[any]int{}}
		for i := range c.Items {
			c.note(i)
		}
	}
}

func (c *Container) note(i int) {
	key := c.Items[i].Key
	switch text, isText := key.value.(string); {
	case !searchable(key):
	case isText:
		c.index.texts[text] = i + 1
	default:
		c.index.others[key.value] = i + 1
	}
}

func (c *Container) find(key Node) int {
	switch text, isText := key.value.(string); {
	case !searchable(key):
	case isText:
		return c.findText(text)
	case c.index == nil: // Beyond the first few, the items are elements without keys.
		return slices.IndexFunc(c.Items[:min(len(c.Items), scanUpTo)], func(item Item) bool { return item.Key == key })
	default:
		return c.index.others[key.value] - 1
	}
	return -1
}

func (c *Container) findText(key string) int {
	if c.index != nil {
		return c.index.texts[key] - 1
	}
	return slices.IndexFunc(c.Items[:min(len(c.Items), scanUpTo)], func(item Item) bool {
		text, isText := item.Key.value.(string)
		return isText && text == key
	})
}

// searchable leaves out huge strings, which a small file could have hashed a million times,
// and objects, which no lookup asks for.
func searchable(key Node) bool {
	text, _ := key.Text()
	return key.Exists() && len(text) <= 4096 && key.Kind() != Object
}

func (c *Container) get(name string) Node {
	if c == nil {
		return Node{}
	}
	var room [3]*Container
	for _, holder := range c.holders(room[:0]) {
		if i := holder.findText(name); i >= 0 {
			return holder.Items[i].Value
		}
	}
	return Node{}
}

// holders appends the containers whose items are c's children: c itself, and for
// an object the dicts that hold its attributes and its slots.
func (c *Container) holders(holders []*Container) []*Container {
	holders = append(holders, c)
	switch state := c.State; {
	case c.Kind != Object:
	case state.Kind() == Dict:
		return append(holders, Unwrap(state))
	case state.Kind() != Tuple || state.Len() != 2 || state.At(1).Kind() != Dict:
	case state.At(0).Kind() == Dict:
		return append(holders, Unwrap(state.At(0)), Unwrap(state.At(1)))
	case state.At(0).Kind() == None:
		return append(holders, Unwrap(state.At(1)))
	}
	return holders
}

// Items yields a node's children with their flags. An object's arguments, and a
// state that is no dict, appear under "args" and "state".
func Items(n Node) iter.Seq[Item] {
	return func(yield func(Item) bool) {
		c := Unwrap(n)
		if c == nil || c.Kind == Tensor {
			return
		}
		var room [3]*Container
		holders := c.holders(room[:0])
		for h, holder := range holders {
			for i, item := range holder.Items {
				if !item.Key.Exists() {
					item.Key = Of(i)
				}
				// Dicts with attribute access store every entry twice.
				if repeated := h > 0 && c.find(item.Key) >= 0; !repeated && !yield(item) {
					return
				}
			}
		}
		if c.Kind != Object || len(c.Args) > 0 && !yield(Item{Key: Of("args"), Value: Sequence(Tuple, c.Args...), Unsaved: IsModule(n)}) {
			return
		}
		if len(holders) == 1 && c.State.IsSet() {
			yield(Item{Key: Of("state"), Value: c.State})
		}
	}
}

// IsMapping reports whether the node is a dict, or an object of a dict's subclass.
func IsMapping(n Node) bool {
	c := Unwrap(n)
	return c != nil && (c.Kind == Dict || c.Kind == Object && len(c.Items) > 0 && c.Items[0].Key.Exists() && !IsModule(n))
}

// Module is the Payload of an nn.Module, whose Items are its parameters, buffers,
// submodules and other attributes.
type Module struct{}

// IsModule reports whether the node is an nn.Module.
func IsModule(n Node) bool {
	c := Unwrap(n)
	return c != nil && c.Payload == Module{}
}
