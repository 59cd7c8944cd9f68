package tree

import (
	"bytes"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Limits on one walk. docs/formats.md lists them.
const (
	MaxDepth     = 500
	maxLeaves    = 1_000_000
	maxSteps     = 16_000_000
	maxPathBytes = 128 << 20
)

// A Leaf is a tensor under its dotted path.
type Leaf struct {
	tensor.Named
	Unsaved   bool   // a module holds it outside its state_dict()
	Optimizer bool   // it lies in an optimizer's state_dict()
	keyEnds   uint32 // a bit for each of the name's first 32 dots, which is set if a key ends there and clear inside one
}

// LiesIn reports whether the leaf is at a path or in the container there. The key "ema.decay" does not lie in "ema".
func (l Leaf) LiesIn(path string) bool {
	return l.Name == path || strings.HasPrefix(l.Name, path+".") && l.keyEnds>>strings.Count(path, ".")&1 == 1
}

// Under returns the leaf as it is once its tree is put under a key.
func (l Leaf) Under(key string) Leaf {
	l.Name, l.keyEnds = key+"."+l.Name, (l.keyEnds<<1|1)<<strings.Count(key, ".")
	return l
}

// Leaves lists the tensors below a node, once for each path that leads to one. A
// tensor that is the node itself is called "tensor". Cycles are not followed.
func Leaves(root Node) ([]Leaf, error) {
	w := walker{barren: map[*Container]bool{}, above: map[*Container]bool{}}
	if t := root.Tensor(); t != nil {
		return []Leaf{{Named: tensor.Named{Name: "tensor", Tensor: t}}}, nil
	}
	if c := Unwrap(root); c != nil && len(c.Items) > 0 && c.Items[0].Value.Tensor() != nil { // a state dict, most likely
		w.leaves = make([]Leaf, 0, min(len(c.Items), maxLeaves))
	}
	if err := w.visit(root, Leaf{}); err != nil {
		return nil, err
	}
	return w.leaves, nil
}

// IsOptimizer reports whether the node is an optimizer's state_dict().
func IsOptimizer(n Node) bool { return n.Get("state").Exists() && n.Get("param_groups").Exists() }

type walker struct {
	leaves []Leaf
	path   []byte
	above  map[*Container]bool // the containers on the path
	barren map[*Container]bool // those known to hold no tensor

	steps, pathBytes int
}

// visit lists the children of n, which inherit the flags in from.
func (w *walker) visit(n Node, from Leaf) error {
	c := Unwrap(n)
	if len(w.above) >= MaxDepth {
		return TooLarge("it nests more than %d levels deep", MaxDepth)
	}
	w.above[c] = true
	defer delete(w.above, c)
	before, parent := len(w.leaves), len(w.path)
	from.Optimizer = from.Optimizer || IsOptimizer(n)
	for item := range Items(n) {
		if w.steps++; w.steps > maxSteps {
			return TooLarge("it has more than %s paths", human.Int(maxSteps))
		}
		child := Unwrap(item.Value)
		if item.Value.Kind() != Tensor && (child == nil || child.IsEmpty() || w.above[child] || w.barren[child]) {
			continue
		}
		leaf := from
		leaf.Unsaved = from.Unsaved || item.Unsaved
		key := item.Key.String()
		if parent == 0 {
			leaf.Name = key // which needs no copy
		}
		if w.path = append(w.path[:parent], key...); item.Key.Kind() != Text {
			w.steps += len(w.path) - parent // Spelling such a key is work of its own.
		}
		if err := w.enter(item.Value, leaf); err != nil {
			return err
		}
	}
	if len(w.leaves) == before {
		w.barren[c] = true
	}
	return nil
}

func (w *walker) enter(n Node, leaf Leaf) error {
	if w.pathBytes += len(w.path); w.pathBytes > maxPathBytes {
		return TooLarge("its paths take more than %d MiB", maxPathBytes>>20)
	}
	if leaf.Tensor = n.Tensor(); leaf.Tensor == nil {
		leaf.keyEnds |= 1 << bytes.Count(w.path, []byte("."))
		w.path = append(w.path, '.')
		return w.visit(n, leaf)
	}
	if len(w.leaves) == maxLeaves {
		return TooLarge("it has more than %s paths to tensors", human.Int(maxLeaves))
	}
	if len(leaf.Name) != len(w.path) {
		leaf.Name = string(w.path)
	}
	w.leaves = append(w.leaves, leaf)
	return nil
}

// IsEmpty reports whether the container has no children.
func (c *Container) IsEmpty() bool { return len(c.Items) == 0 && len(c.Args) == 0 && !c.State.IsSet() }

// TooLarge returns the refusal for a file that is past one of the limits.
func TooLarge(format string, args ...any) error {
	return diag.Errorf("past-limit",
		"That is past depickle's limit, and no ordinary checkpoint comes near it. If you trust the file, save the weights alone and open that.",
		format, args...)
}
