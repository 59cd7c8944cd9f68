package compare

import (
	"context"
	"math"
	"regexp"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/tensor"
	"depickle/internal/human"
	"depickle/internal/progress"
)

const (
	maxSettings = 1000
	maxSteps    = 8_000_000
	valueLength = 120
)

// A differ walks two trees in step and notes the values that differ. It leaves
// tensors other than scalars to the comparison of tensors.
type differ struct {
	ctx      context.Context
	settings []Setting
	equal    int
	unlisted int
	err      error

	skip    func(tree.Node) bool // what is compared in another way
	isModel func(path string) bool
	alike   map[[3]string]int // indices of settings, by pattern and values
	seen    map[[2]tree.Node]bool
	steps   int
}

func newDiffer(ctx context.Context) *differ {
	return &differ{ctx: ctx, settings: []Setting{}, alike: map[[3]string]int{}, seen: map[[2]tree.Node]bool{}}
}

// perParameter matches what tells one parameter, or one element of a list, from the next.
var perParameter = regexp.MustCompile(`(\.state\.).+(\.[^.]+)$|(\.)\d+(\.|$)`)

// add notes a difference. Those that differ alike for many parameters become one.
func (d *differ) add(path string, a, b *string) {
	spelled := func(value *string) string {
		if value == nil {
			return ""
		}
		return "=" + *value
	}
	pattern := perParameter.ReplaceAllString(path, "$1$3*$2$4")
	key := [3]string{pattern, spelled(a), spelled(b)}
	model := d.isModel != nil && d.isModel(path)
	switch i, ok := d.alike[key]; {
	case ok && d.settings[i].Path == path:
	case ok:
		d.settings[i].Path = pattern
		d.settings[i].Count++
	case len(d.settings) >= maxSettings && (!model || len(d.settings) >= 2*maxSettings):
		d.unlisted++
	default:
		d.alike[key], d.settings = len(d.settings), append(d.settings, Setting{Path: path, A: a, B: b, Count: 1, Model: model})
	}
}

// walk compares a and b, of which one may be absent.
func (d *differ) walk(path string, a, b tree.Node, depth int) {
	d.steps++
	if d.err == nil && (d.steps > maxSteps || depth > tree.MaxDepth) {
		d.err = tree.TooLarge("comparing the settings takes more than %s steps or %d levels", human.Int(maxSteps), tree.MaxDepth)
	}
	a, b = d.value(a), d.value(b)
	switch {
	case d.err != nil || !a.Exists() && !b.Exists():
	case isKeyed(a) && isKeyed(b):
		if a.Kind() == tree.Object && b.Kind() == tree.Object && a.Class() != b.Class() {
			d.add(path, new(a.Class()), new(b.Class()))
		}
		d.children(path, a, b, depth)
	case isList(a) && isList(b):
		d.lists(path, a, b, depth)
	case sameValue(a, b):
		d.equal++
	default:
		d.add(path, spell(a), spell(b))
	}
}

// hides reports whether a node is no setting.
func (d *differ) hides(n tree.Node) bool {
	return n.Tensor() != nil && !isNumber(n.Tensor()) || d.skip != nil && d.skip(n)
}

// value reads a tensor that is a number, such as a step count, and hides what is not a setting.
func (d *differ) value(n tree.Node) tree.Node {
	t := n.Tensor()
	switch {
	case d.hides(n) || t != nil && d.err != nil:
		return tree.Node{}
	case t == nil:
		return n
	}
	number, err := t.Item(progress.Muted(d.ctx))
	d.err = err
	if number == math.Trunc(number) && math.Abs(number) < 1<<53 {
		return tree.Of(int64(number))
	}
	return tree.Of(number)
}

// isNumber reports whether a tensor is a scalar that a float64 can stand for.
func isNumber(t *tensor.Tensor) bool {
	return len(t.Shape()) == 0 && t.Err() == nil && (t.DType().IsFloat() || t.DType() == tensor.I32 || t.DType() == tensor.I64)
}

func isKeyed(n tree.Node) bool {
	return !n.Exists() || n.Kind() == tree.Dict || n.Kind() == tree.Object
}

func isList(n tree.Node) bool {
	return !n.Exists() || n.Kind() == tree.List || n.Kind() == tree.Tuple || n.Kind() == tree.Set
}

// visit reports whether two containers meet for the first time, which ends cycles.
func (d *differ) visit(a, b tree.Node) bool {
	first := !d.seen[[2]tree.Node{a, b}]
	d.seen[[2]tree.Node{a, b}] = true
	return first
}

func (d *differ) children(path string, a, b tree.Node, depth int) {
	if !d.visit(a, b) {
		return
	}
	var names []string
	values := map[string][2]tree.Node{}
	for side, n := range []tree.Node{a, b} {
		for key, child := range n.Children() {
			if d.hides(child) {
				d.steps++
				continue
			}
			name := human.Clip(key.String(), 400)
			both, known := values[name]
			if !known {
				names = append(names, name)
			}
			both[side] = child
			values[name] = both
		}
	}
	for _, name := range names {
		d.walk(below(path, name), values[name][0], values[name][1], depth+1)
	}
}

// below extends a path. One that ends in ": " is that of a file.
func below(path, key string) string {
	if path == "" || strings.HasSuffix(path, ": ") {
		return path + key
	}
	return human.Clip(path+"."+key, 600)
}

// lists treats a list of plain values as one setting, and walks what two other lists have in common.
func (d *differ) lists(path string, a, b tree.Node, depth int) {
	if !d.visit(a, b) {
		return
	}
	plain, same := true, a.Exists() == b.Exists()
	for i := range max(a.Len(), b.Len()) {
		for _, element := range []tree.Node{a.At(i), b.At(i)} {
			plain = plain && tree.Unwrap(element) == nil && element.Kind() != tree.Tensor
		}
		same = same && sameValue(a.At(i), b.At(i))
	}
	d.steps += max(a.Len(), b.Len()) / 16
	switch {
	case plain && same:
		d.equal++
	case plain:
		d.add(path, spell(a), spell(b))
	default:
		if a.Len() != b.Len() {
			d.add(path, length(a), length(b))
		}
		for i := range min(a.Len(), b.Len()) {
			d.walk(below(path, tree.Of(i).String()), a.At(i), b.At(i), depth+1)
		}
	}
}

// sameValue compares values that have no parts. NaN equals itself, and 1 equals 1.0.
func sameValue(a, b tree.Node) bool {
	x, isNumberA := a.Float()
	y, isNumberB := b.Float()
	switch {
	case isNumberA && isNumberB && (a.Kind() == tree.Float || b.Kind() == tree.Float):
		return x == y || math.IsNaN(x) && math.IsNaN(y)
	case a.Kind() != b.Kind():
		return false
	case a.Kind() == tree.Global:
		return a.Class() == b.Class()
	}
	return a == b || a.Kind() == tree.Int && a.String() == b.String()
}

func spell(n tree.Node) *string {
	if !n.Exists() {
		return nil
	}
	return new(tree.Repr(n, valueLength))
}

func length(n tree.Node) *string {
	if !n.Exists() {
		return nil
	}
	return new(human.Count(n.Len(), "item"))
}
