// Package nn runs a model forward, in float32.
//
// Each [Family] is one file, with its name, its defaults and the modules of its layers. Those are written in the
// operations of [pass], which hide where the weights are: scoring streams them from the source, a block at a time,
// and generating holds them in a [Store], in the dtype that the source has.
package nn

import (
	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// A Network is a model that is ready to run. Networks of one store run one at a time.
type Network struct {
	Family *Family
	sizes
	embeddings     []*matrix // the first is that of the tokens
	embeddingScale float32   // or 0
	sublayers      []sublayer
	finalNorm      norm
	head           *linear

	linears []*linear
	store   *Store
	cache   cache // of the last generation, for the next to go on from
}

// A sublayer adds after(module(before(x))) to the hidden states x. Most have no norm after, and a module that reads nothing has none before.
type sublayer struct {
	before norm
	module module
	after  norm
}

// A module, such as attention or an MLP, replaces the hidden states of a pass with its output.
type module interface {
	apply(p *pass, h kernel.Grid)
}

// modulesOf lists the modules of one type, in order.
func modulesOf[M module](n *Network) (all []M) {
	for _, s := range n.sublayers {
		if m, is := s.module.(M); is {
			all = append(all, m)
		}
	}
	return all
}

// sizes are what every family has, under one set of names.
type sizes struct {
	Vocabulary int
	Context    int // the most tokens that it can see at once

	layers, width, inner     int
	heads, keyHeads, headDim int
}

// New returns the network of a model, or refuses a setting that is not implemented. It reads nothing.
func (s *Store) New(m *model.Model) (*Network, error) {
	family := FamilyOf(m.Config.Node)
	if family == nil {
		return nil, diag.Errorf("not-runnable", fixElsewhere, "only a %s can run here, and this model's type is %s",
			FamilyNames(), tree.Repr(m.Config.Node.Get("model_type"), 60))
	}
	b := &builder{model: m, family: family}
	if b.build(s); b.err != nil {
		return nil, b.err
	}
	s.networks = append(s.networks, b.network)
	return b.network, nil
}

const (
	longestDefaultWindow = 1024
	mostActivationBytes  = 256 << 20
)

// Window returns how many tokens go through the layers at once, unless the user says otherwise.
func (n *Network) Window() int { return n.WindowUpTo(longestDefaultWindow) }

// WindowUpTo returns a window of so many tokens, or a shorter one that fits the context and the memory for activations.
func (n *Network) WindowUpTo(tokens int) int {
	window := min(n.Context, tokens)
	for window > 16 && n.ActivationBytes(window) > mostActivationBytes {
		window /= 2
	}
	return window
}

// ActivationBytes returns the most memory that a pass over so many tokens needs, with one layer's keys and values.
func (n *Network) ActivationBytes(tokens int) int64 {
	perToken := 2*n.width + 2*n.inner + (2*n.heads+4*n.keyHeads)*n.headDim
	return 4 * int64(perToken) * int64(tokens)
}

// passBytes returns the bytes of weights that one pass goes through, which is how it counts progress.
func (n *Network) passBytes() int64 {
	total := bytesInUse(n.linears...)
	for _, m := range n.embeddings {
		if !m.loaded {
			total += m.source.Size()
		}
	}
	return total
}

var errNotFinite = diag.Errorf("not-finite", "Look at the statistics of its weights, or try an earlier checkpoint.",
	"the model's output is NaN or infinite, as that of a run that diverged is")
