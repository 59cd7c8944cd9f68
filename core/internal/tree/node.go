// Package tree is the inert form of Python data: what a pickle or a JSON file
// holds, with nothing run to build it.
package tree

import (
	"iter"
	"math/big"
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
		c := Unwrap(n)
		if c == nil {
			return Node{}
		}
		n = c.get(key)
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
	c := Unwrap(n)
	if c == nil || c.Kind != List && c.Kind != Tuple {
		return nil, false
	}
	values := make([]int64, len(c.Items))
	for i, item := range c.Items {
		var ok bool
		if values[i], ok = item.Value.Int(); !ok {
			return nil, false
		}
	}
	return values, true
}
