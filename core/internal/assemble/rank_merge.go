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
	noticed          *readingLog

	merged    map[*tree.Container]result[held, tree.Node] // keeps cycles and shared values as they are
	gathered  map[any]result[any, *tensor.Tensor]         // keeps tied tensors tied
	work      int
	isTooMuch bool // the walk was given up
}

type result[In, Out any] struct {
	from []In
	out  Out
}

// mergeRanks gives a part the one tree that the ranks' files make up.
func (p *Part) mergeRanks(files []*rankFile, incomplete error) {
	m := &merger{
		incomplete: incomplete, noticed: new(readingLog),
		merged: map[*tree.Container]result[held, tree.Node]{}, gathered: map[any]result[any, *tensor.Tensor]{},
	}
	root := m.merge(mapped(files, func(file *rankFile) held { return held{file, file.part.Root} }), "", 0)
	p.Findings, p.Faults, p.noticed = append(p.Findings, m.findings...), append(p.Faults, m.faults...), m.noticed
	if m.isTooMuch {
		p.fail(errTooComplex)
		return
	}
	p.fail(m.mixed)
	p.setRoot(root)
}

func (m *merger) merge(nodes []held, path string, depth int) tree.Node {
	first := nodes[0].node
	c := tree.Unwrap(first)
	if done, ok := m.merged[c]; ok && slices.Equal(done.from, nodes) {
		return done.out
	}
	m.work++
	if l := nodes[0].local(); l != nil {
		m.work += len(l.pieces)
	}
	switch {
	case m.isTooMuch || m.work > maxWork || depth > 2*tree.MaxDepth:
		m.isTooMuch = true
		return first
	case slices.ContainsFunc(nodes, func(h held) bool { return h.node.Tensor() != nil || h.local() != nil }):
		out := tree.Of(m.tensor(nodes, path))
		if c != nil {
			m.merged[c] = result[held, tree.Node]{nodes, out}
		}
		return out
	case c == nil || c.Kind == tree.Global:
		m.compare(nodes, path, func(n tree.Node) string { return tree.Repr(n, 200) })
		return first
	}
	m.compare(nodes, path, func(n tree.Node) string { return string(n.Kind()) })
	out := &tree.Container{Kind: c.Kind, Class: c.Class, Payload: c.Payload}
	m.merged[c] = result[held, tree.Node]{nodes, tree.Of(out)}
	m.fill(out, nodes, path, depth+1)
	return tree.Of(out)
}

func (h held) local() *local { return h.file.locals[tree.Unwrap(h.node)] }

// compare warns if the ranks disagree about a value.
func (m *merger) compare(nodes []held, path string, spell func(tree.Node) string) {
	const mostWarnings = 10
	first := nodes[0]
	for _, other := range nodes[1:] {
		if other.node == first.node || spell(other.node) == spell(first.node) {
			continue
		}
		if m.mixed == nil && countsSteps(path) && first.node.IsSet() && other.node.IsSet() {
			m.mixed = mixedSaves(first.file.name, first.node.String(), other.file.name, other.node.String())
		} else if len(m.findings) < mostWarnings {
			m.findings = append(m.findings, copiesDiffer(path, first.file.name, other.file.name))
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

// A child is an item of one rank's container.
type child struct {
	held
	item  tree.Item
	index int
}

// slot is equal for the items of several ranks that stand for the same thing.
func (c child) slot() any {
	switch text, _ := c.item.Key.Text(); {
	case tree.Unwrap(c.item.Key) != nil:
		return c.item.Key.String() // Equal tuples in two files are different nodes.
	case c.item.Key.Exists() && len(text) <= maxName:
		return c.item.Key
	}
	return c.index
}

// fill gives a container the items, the arguments and the state that any rank has.
func (m *merger) fill(out *tree.Container, nodes []held, path string, depth int) {
	var items []child
	var states []held
	args := map[int][]held{}
	for _, h := range nodes {
		c := tree.Unwrap(h.node)
		if c == nil {
			continue
		}
		for i, item := range c.Items {
			items = append(items, child{held{h.file, item.Value}, item, i})
		}
		for i, arg := range c.Args {
			args[i] = append(args[i], held{h.file, arg})
		}
		if c.State.Exists() {
			states = append(states, held{h.file, c.State})
		}
	}
	for _, same := range lists.GroupBy(items, child.slot) {
		item, key := same[0].item, cmp.Or(same[0].item.Key, tree.Of(same[0].index))
		below := clip(strings.TrimPrefix(path+"."+clip(key.String()), "."))
		item.Value = m.merge(mapped(same, func(c child) held { return c.held }), below, depth)
		out.PutItem(item)
	}
	for i := range len(args) {
		out.Args = append(out.Args, m.merge(args[i], path, depth))
	}
	if states != nil {
		out.State = m.merge(states, path, depth)
	}
}

// tensor gathers a distributed tensor. An ordinary one is a copy on every rank.
func (m *merger) tensor(nodes []held, path string) *tensor.Tensor {
	var whole *local
	var pieces []piece
	for _, h := range nodes {
		l := h.local()
		if t := h.node.Tensor(); l == nil && t != nil {
			l = &local{dtype: t.DType(), shape: t.Shape(), pieces: []tensor.Piece{wholePiece(t, "").Piece}}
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
			pieces = append(pieces, piece{p, h.file.name})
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
		m.gathered[key] = result[any, *tensor.Tensor]{identity, assemble(whole.dtype, whole.shape, pieces, m.noticed.warnOfCopies(path))}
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
			"the ranks disagree about it: it is %s %s in %s, and %s %s on a lower rank", l.dtype, l.shape, h.file.name, whole.dtype, whole.shape)
	}
	return nil
}
