package compare

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

const (
	maxSettings  = 1000
	maxSteps     = 8_000_000
	valueLength  = 120
	longestValue = 1 << 20 // characters
)

// A differ walks two trees in step and notes the values that differ. It leaves
// tensors other than scalars to the comparison of tensors.
type differ struct {
	ctx      context.Context
	settings []Setting
	equal    int
	unlisted int
	unread   []string // the paths of bare storages, whose bytes the tree does not offer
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
	const absent = "" // No value is spelled so.
	pattern := perParameter.ReplaceAllString(path, "$1$3*$2$4")
	path = cmp.Or(path, "the top level")
	key := [3]string{pattern, *cmp.Or(a, new(absent)), *cmp.Or(b, new(absent))}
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

// spend counts work against the limits, and reports whether the walk may go on.
func (d *differ) spend(steps, depth int) bool {
	d.steps += steps
	if d.err == nil && (d.steps > maxSteps || depth > tree.MaxDepth) {
		d.err = tree.TooLarge("comparing the settings takes more than %s steps or %d levels", human.Int(maxSteps), tree.MaxDepth)
	}
	return d.err == nil
}

// walk compares a and b, of which one may be absent.
func (d *differ) walk(path string, a, b tree.Node, depth int) {
	if !d.spend(1, depth) {
		return
	}
	a, b = d.value(a, path, 0), d.value(b, path, 1)
	switch {
	case d.err != nil || !a.Exists() && !b.Exists():
	case isKeyed(a) && isKeyed(b):
		d.classes(path, a, b)
		d.children(path, a, b, depth)
	case isList(a) && isList(b):
		d.lists(path, a, b, depth)
	case sameValue(a, b):
		d.equal++
	default:
		d.addValues(path, a, b)
	}
}

// classes notes what the children of two dicts or objects do not show.
func (d *differ) classes(path string, a, b tree.Node) {
	class := func(n tree.Node) string {
		if n.Kind() == tree.Object {
			return n.Class()
		}
		return "dict"
	}
	switch {
	case !a.Exists() || !b.Exists():
		if a.Len()+b.Len() == 0 {
			d.addValues(path, a, b)
		}
	case class(a) != class(b):
		d.add(path, new(class(a)), new(class(b)))
	case strings.HasPrefix(class(a), "torch.") && strings.HasSuffix(class(a), "Storage") && len(d.unread) < maxSettings:
		d.unread = append(d.unread, path)
	}
}

// hides reports whether a node is no setting.
func (d *differ) hides(n tree.Node) bool {
	return n.Tensor() != nil && !isNumber(n.Tensor()) || d.skip != nil && d.skip(n)
}

// value reads a tensor that is a number, such as a step count, and hides what is not a setting.
func (d *differ) value(n tree.Node, path string, side int) tree.Node {
	t := n.Tensor()
	switch {
	case d.hides(n) || t != nil && d.err != nil:
		return tree.Node{}
	case t == nil:
		return n
	}
	n, err := readNumber(tensor.WithoutProgress(d.ctx), t)
	if err != nil {
		d.err = cannotCompare(path, side, err)
	}
	return n
}

func readNumber(ctx context.Context, t *tensor.Tensor) (n tree.Node, err error) {
	if t.DType() == tensor.I64 { // A float64 would drop the low bits of a seed.
		err = tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
			n = tree.Of(int64(binary.LittleEndian.Uint64(chunks[0])))
			return nil
		}, t)
		return n, err
	}
	number, err := t.Item(ctx)
	if number == math.Trunc(number) && math.Abs(number) < 1<<53 {
		return tree.Of(int64(number)), err
	}
	return tree.Of(number), err
}

// isNumber reports whether a tensor is a scalar that a plain number can stand for.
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
	// Keys such as 1 and "1" are spelled alike, and are told apart by their order.
	type slot struct {
		key string
		nth int
	}
	var slots []slot
	values := map[slot][2]tree.Node{}
	for side, n := range []tree.Node{a, b} {
		met := map[string]int{}
		for key, child := range n.Children() {
			if d.hides(child) {
				d.steps++
				continue
			}
			at := slot{key: key.String()}
			if !d.spend(len(at.key)/256, depth) {
				return
			}
			at.nth = met[at.key]
			met[at.key]++
			both, known := values[at]
			if !known {
				slots = append(slots, at)
			}
			both[side] = child
			values[at] = both
		}
	}
	for _, at := range slots {
		d.walk(below(path, human.Clip(at.key, 400)), values[at][0], values[at][1], depth+1)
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
	if a.Kind() == tree.Set && b.Kind() == tree.Set {
		a, b = d.inOrder(a), d.inOrder(b)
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
		d.addValues(path, a, b)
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
	return a == b || a.Kind() == tree.Int && tree.Repr(a, longestValue) == tree.Repr(b, longestValue)
}

// inOrder sorts a set by the spelling of its elements, since a pickle holds them in any order.
func (d *differ) inOrder(set tree.Node) tree.Node {
	const keyLength = 4096
	var elements []tree.Node
	keys := map[tree.Node]string{}
	for _, element := range set.Children() {
		elements, keys[element] = append(elements, element), tree.Repr(element, keyLength)
		if !d.spend(1+len(keys[element])/16, 0) {
			return set
		}
	}
	slices.SortStableFunc(elements, func(a, b tree.Node) int { return cmp.Compare(keys[a], keys[b]) })
	return tree.Sequence(tree.Set, elements...)
}

// addValues notes two values that differ. Of long ones it keeps the part where they begin to.
func (d *differ) addValues(path string, a, b tree.Node) {
	x, y := spell(path, a), spell(path, b)
	if x != nil && y != nil && *x == *y {
		wholeA, wholeB := tree.ReprAt(path, a, longestValue), tree.ReprAt(path, b, longestValue)
		d.spend((len(wholeA)+len(wholeB))/256, 0)
		if wholeA != wholeB {
			*x, *y = human.Contrast(wholeA, wholeB, valueLength)
		} else {
			*y = "another value that looks alike"
		}
	}
	d.add(path, x, y)
}

func spell(path string, n tree.Node) *string {
	if !n.Exists() {
		return nil
	}
	return new(tree.ReprAt(path, n, valueLength))
}

func length(n tree.Node) *string {
	if !n.Exists() {
		return nil
	}
	return new(human.Count(n.Len(), "item"))
}
