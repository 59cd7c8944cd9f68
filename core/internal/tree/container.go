package tree

import (
	"iter"
	"slices"
)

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

// An index keeps strings apart, because nearly all keys are, and a map of them is several times faster.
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

// PutItem is Put for a whole item.
func (c *Container) PutItem(item Item) {
	if i := c.find(item.Key); i >= 0 {
		c.Items[i] = item
		return
	}
	c.Items = append(c.Items, item)
	if c.index == nil && len(c.Items) > scanUpTo {
		c.index = &index{map[string]int{}, map[any]int{}}
		for i := range c.Items {
			c.note(i)
		}
	} else if c.index != nil {
		c.note(len(c.Items) - 1)
	}
}

func (c *Container) note(i int) {
	key := c.Items[i].Key
	switch text, isText := key.value.(string); {
	case !searchable(key):
	case isText:
		c.index.texts[text] = i
	default:
		c.index.others[key.value] = i
	}
}

func (c *Container) find(key Node) int {
	switch {
	case !searchable(key):
		return -1
	case c.index == nil: // Beyond the first few, the items are elements without keys.
		return slices.IndexFunc(c.Items[:min(len(c.Items), scanUpTo)], func(item Item) bool { return item.Key == key })
	}
	if text, isText := key.value.(string); isText {
		return c.findText(text)
	}
	if i, ok := c.index.others[key.value]; ok {
		return i
	}
	return -1
}

func (c *Container) findText(key string) int {
	if c.index == nil {
		return slices.IndexFunc(c.Items[:min(len(c.Items), scanUpTo)], func(item Item) bool {
			text, isText := item.Key.value.(string)
			return isText && text == key
		})
	}
	if i, ok := c.index.texts[key]; ok {
		return i
	}
	return -1
}

// searchable leaves out huge strings, which a small file could have hashed a million times,
// and objects, which no lookup asks for.
func searchable(key Node) bool {
	text, _ := key.Text()
	return key.Exists() && len(text) <= 4096 && key.Kind() != Object
}

func (c *Container) get(name string) Node {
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
	if c.Kind != Object {
		return holders
	}
	states := [2]Node{c.State}
	if c.State.Kind() == Tuple && c.State.Len() == 2 && c.State.At(1).Kind() == Dict &&
		(c.State.At(0).Kind() == Dict || c.State.At(0).Kind() == None) {
		states = [2]Node{c.State.At(0), c.State.At(1)}
	}
	for _, state := range states {
		if state.Kind() == Dict {
			holders = append(holders, Unwrap(state))
		}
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
