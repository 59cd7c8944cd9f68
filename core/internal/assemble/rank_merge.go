package assemble

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// A held node is what one rank has at some path.
type held struct {
	file *rankFile
	node tree.Node
}

// A merger walks the trees of all ranks in step, and builds the tree of the whole.
type merger struct {
	incomplete       error // makes every distributed tensor unreadable
	mixed            error // the ranks are at different steps
	findings, faults []diag.Diagnostic
	noticed          readingLog

	merged   map[*tree.Container]result[held, tree.Node] // keeps cycles and shared values as they are
	gathered map[any]result[any, *tensor.Tensor]         // keeps tied tensors tied
	work     int
}

type result[In, Out any] struct {
	from []In
	out  Out
}

func newMerger(incomplete error) *merger {
	return &merger{incomplete: incomplete, merged: map[*tree.Container]result[held, tree.Node]{}, gathered: map[any]result[any, *tensor.Tensor]{}}
}

func (m *merger) merge(nodes []held, path string, depth int) (tree.Node, error) {
	first := nodes[0].node
	c := tree.Unwrap(first)
	if done, ok := m.merged[c]; ok && slices.Equal(done.from, nodes) {
		return done.out, nil
	}
	m.work += len(nodes[0].file.locals[c].all()) + 1
	if m.work > maxWork || depth > 2*tree.MaxDepth {
		return tree.Node{}, errTooComplex
	}
	switch {
	case slices.ContainsFunc(nodes, func(h held) bool { return h.node.Tensor() != nil || h.local() != nil }):
		out := tree.Of(m.tensor(nodes, path))
		if c != nil {
			m.merged[c] = result[held, tree.Node]{nodes, out}
		}
		return out, nil
	case c == nil || c.Kind == tree.Global:
		m.compare(nodes, path, func(n tree.Node) string { return tree.Repr(n, 200) })
		return first, nil
	}
	m.compare(nodes, path, func(n tree.Node) string { return string(n.Kind()) })
	out := &tree.Container{Kind: c.Kind, Class: c.Class, Payload: c.Payload}
	m.merged[c] = result[held, tree.Node]{nodes, tree.Of(out)}
	return tree.Of(out), m.fill(out, nodes, path, depth+1)
}

func (h held) local() *local { return h.file.locals[tree.Unwrap(h.node)] }

func (l *local) all() []tensor.Piece {
	if l == nil {
		return nil
	}
	return l.pieces
}

// compare warns if the ranks disagree about a value.
func (m *merger) compare(nodes []held, path string, spell func(tree.Node) string) {
	const mostWarnings = 10
	first := nodes[0]
	for _, other := range nodes[1:] {
		if other.node == first.node || spell(other.node) == spell(first.node) {
			continue
		}
		if m.mixed == nil && countsSteps(path) && first.node.IsSet() && other.node.IsSet() {
			m.mixed = mixedSaves(first.file.Name, first.node.String(), other.file.Name, other.node.String())
		} else if len(m.findings) < mostWarnings {
			m.findings = append(m.findings, copiesDiffer(path, first.file.Name, other.file.Name))
		}
		return
	}
}

var (
	stepCounter = regexp.MustCompile(`(^|[._])(steps?|iter|iteration|iter_num|epoch|num_updates)$`)
	ownToRank   = regexp.MustCompile(`data|sampler|rng`)
)

// countsSteps reports whether the ranks of one save have to agree on the value at this path.
func countsSteps(path string) bool {
	return stepCounter.MatchString(path) && !ownToRank.MatchString(path)
}

// compareCopies holds the checksums of a step counter's or a weight's copies against each other, which costs no read.
func (m *merger) compareCopies(path string, pieces []piece) {
	first, other, differ := differingCopies(pieces)
	switch {
	case !differ:
	case countsSteps(path):
		m.mixed = cmp.Or(m.mixed, diag.Errorf("mixed-saves", fixOneSave,
			"the files are from different saves: %s and %s are at different steps (%s)", first, other, path))
	case len(m.faults) == 0 && (strings.HasSuffix(path, ".weight") || strings.HasSuffix(path, ".bias")):
		m.faults = append(m.faults, diag.Faultf("ranks-differ", fixOneSave+" If the ranks trained apart, no one model is in these files.",
			"%s and %s hold different values of this weight, which the ranks of one save have in common.", first, other).At(path))
	}
}

// A child is one part of a container: an item, an argument or the state.
type child struct {
	held
	item tree.Item
	slot slot
}

type role int

const (
	asItem role = iota
	asArgument
	asState
)

// A slot tells which children of several ranks stand for the same thing.
type slot struct {
	role  role
	index int
	key   any
}

func children(h held) (all []child) {
	c := tree.Unwrap(h.node)
	if c == nil {
		return nil
	}
	for i, item := range c.Items {
		s := slot{role: asItem, index: i}
		if tree.Unwrap(item.Key) != nil {
			s = slot{role: asItem, key: item.Key.String()} // Equal tuples in two files are different nodes.
		} else if text, _ := item.Key.Text(); item.Key.Exists() && len(text) <= maxName {
			s = slot{role: asItem, key: item.Key}
		}
		all = append(all, child{held{h.file, item.Value}, item, s})
	}
	for i, arg := range c.Args {
		all = append(all, child{held: held{h.file, arg}, slot: slot{role: asArgument, index: i}})
	}
	if c.State.Exists() {
		all = append(all, child{held: held{h.file, c.State}, slot: slot{role: asState}})
	}
	return all
}

// fill gives a container the children that any rank has.
func (m *merger) fill(out *tree.Container, nodes []held, path string, depth int) error {
	var all []child
	for _, h := range nodes {
		all = append(all, children(h)...)
	}
	for _, same := range lists.GroupBy(all, func(c child) slot { return c.slot }) {
		first, values, below := same[0], make([]held, len(same)), path
		for i, c := range same {
			values[i] = c.held
		}
		if key := first.item.Key; key.Exists() {
			below = join(path, key.String())
		} else if first.slot.role == asItem {
			below = join(path, tree.Of(first.slot.index).String())
		}
		value, err := m.merge(values, below, depth)
		first.item.Value = value
		switch {
		case err != nil:
			return err
		case first.slot.role == asArgument:
			out.Args = append(out.Args, value)
		case first.slot.role == asState:
			out.State = value
		case first.item.Key.Exists():
			out.PutItem(first.item)
		default:
			out.Append(value)
		}
	}
	return nil
}

func join(path, key string) string { return clip(strings.TrimPrefix(path+"."+clip(key), ".")) }

// tensor gathers a distributed tensor. An ordinary one is a copy on every rank.
func (m *merger) tensor(nodes []held, path string) *tensor.Tensor {
	var whole *local
	var pieces []piece
	for _, h := range nodes {
		l := h.local()
		if t := h.node.Tensor(); l == nil && t != nil {
			l = &local{dtype: t.DType(), shape: t.Shape(), pieces: []tensor.Piece{{Offset: make([]int64, len(t.Shape())), Tensor: t}}}
		} else if l == nil {
			continue // Some trainers save a tensor on one rank and None on the others.
		}
		if whole == nil {
			whole = l
		}
		if err := m.fault(h, l, whole, path); err != nil {
			return tensor.Unreadable(whole.dtype, whole.shape, err)
		}
		for _, p := range l.pieces {
			pieces = append(pieces, piece{p, h.file.Name})
		}
	}
	if len(nodes) == 1 && nodes[0].local() == nil {
		return nodes[0].node.Tensor()
	}
	identity := []any{whole.shape.String()}
	for _, p := range pieces {
		identity = append(identity, tensor.Shape(p.Offset).String(), p.Tensor.Identity())
	}
	key := identity[min(2, len(identity)-1)]
	if done, ok := m.gathered[key]; !ok || !slices.Equal(done.from, identity) || len(pieces) == 0 {
		m.compareCopies(path, pieces)
		m.gathered[key] = result[any, *tensor.Tensor]{identity, assemble(path, whole.dtype, whole.shape, pieces, &m.noticed)}
	}
	return m.gathered[key].out
}

// fault says why one rank's part keeps a tensor from being rebuilt.
func (m *merger) fault(h held, l, whole *local, path string) error {
	switch {
	case isFlatName(path):
		return errFlat
	case l.err != nil:
		return l.err
	case h.local() != nil && m.incomplete != nil:
		return m.incomplete
	case l.dtype != whole.dtype || !slices.Equal(l.shape, whole.shape):
		return diag.Errorf("bad-pieces", fixOneSave+" If the ranks split it by hand, only their code can put it together.",
			"the ranks disagree about it: it is %s %s in %s, and %s %s on a lower rank", l.dtype, l.shape, h.file.Name, whole.dtype, whole.shape)
	}
	return nil
}
