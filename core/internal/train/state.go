package train

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// Saved is one kind of training state. The zero value means that the checkpoint has none.
type Saved struct {
	Source string             // the file, and the key within it
	Nodes  []tree.Node        // several when there are several optimizers, or ranks
	Parts  []*checkpoint.Part // that hold the nodes
	Err    error              // it is there, but cannot be used
	// NotRead says what is there in a form that we do not know. It may be sound.
	NotRead string
}

// Node returns the first node, which is absent if there is none.
func (s Saved) Node() tree.Node {
	if len(s.Nodes) == 0 {
		return tree.Node{}
	}
	return s.Nodes[0]
}

// Usable reports whether the state is there and could be opened.
func (s Saved) Usable() bool { return len(s.Nodes) > 0 && s.Err == nil }

// Source spells a place in a file: "last.ckpt [optimizer_states.0]".
func Source(p *checkpoint.Part, path string) string {
	if path == "" {
		return p.Name
	}
	return p.Name + " [" + human.Clip(path, 200) + "]"
}

// savedAt returns the state that a node stands for. It is the zero value if the node is absent or None.
func savedAt(p *checkpoint.Part, path string, n tree.Node) Saved {
	if !n.IsSet() {
		return Saved{}
	}
	return Saved{Source: Source(p, path), Nodes: []tree.Node{n}, Parts: []*checkpoint.Part{p}}
}

// A State is what a trainer saved in places or forms of its own, put as PyTorch's state dicts have it.
type State struct {
	Progress    Saved
	StepKey     string
	Step, Epoch tree.Node
	// Skipped counts the steps in which the optimizer did nothing, because gradients overflowed.
	Skipped int64

	// What is nil lies where most trainers put it, if anywhere.
	Optimizer, Scheduler, Scaler, RNG *Saved
	// Flattened is set if the optimizer sees many parameters as one.
	Flattened bool
}

// OfCheckpoint returns the trainer whose own layout the checkpoint has, and its state, or nil. It reads no tensor.
func OfCheckpoint(c *checkpoint.Checkpoint) (*Trainer, *State) {
	for _, t := range trainers {
		if t.state == nil {
			continue
		}
		if state := t.state(c); state != nil {
			return t, state
		}
	}
	return nil, nil
}

// partWith returns the first part whose top has all the keys, or nil.
func partWith(c *checkpoint.Checkpoint, keys ...string) *checkpoint.Part {
	for _, p := range c.Parts {
		if hasKeys(p.Root, keys...) {
			return p
		}
	}
	return nil
}

// dict builds a node from keys and values in turn.
func dict(pairs ...any) tree.Node {
	d := tree.NewDict()
	for i := 0; i < len(pairs); i += 2 {
		d.Put(pairs[i], pairs[i+1])
	}
	return tree.Of(d)
}
