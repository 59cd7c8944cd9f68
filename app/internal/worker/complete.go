package worker

import (
	"context"
	"path"
	"regexp"
	"slices"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/internal/diag"
)

// loose is the folder of files that were given by themselves.
const loose = "."

var (
	textName  = regexp.MustCompile(`(?i)\.(json|txt|model|jinja|tiktoken|ya?ml)$|meta[^/]*\.pkl$`)
	stateName = regexp.MustCompile(`(?i)optim|sched|scaler|rng|random_states|training_`)
)

// completedBy returns the set with the dropped files in it, if they belong to its
// checkpoint c: missing shards or ranks, a sound copy of a broken file, a config,
// training state. It returns nil for files that stand by themselves.
func (s *set) completedBy(ctx context.Context, c *checkpoint.Checkpoint, drop *set) *set {
	if whole := s.withPieces(ctx, c, drop); whole != nil {
		return whole
	}
	added, moved := drop.placedBeside(c)
	// A folder of tensors is whole. At most it takes up loose files that wait for their weights.
	if !moved && (c.Main != nil || path.Dir(s.members[0].Name) != loose) {
		return nil
	}
	var kept []member
	for _, m := range s.members {
		if !slices.ContainsFunc(added, func(a member) bool { return a.Name == m.Name }) {
			kept = append(kept, m)
		} else if !textName.MatchString(m.Name) && !isBrokenFile(c, m.Name) {
			return nil
		}
	}
	if len(kept) == 0 {
		return nil
	}
	whole := newSet(ctx, append(kept, added...))
	if whole.parts() < s.parts()+drop.parts() && moved { // Pieces of one part have come together.
		return whole
	}
	rivals := func(other *checkpoint.Checkpoint) bool { return areRivals(c, other) || areRivals(other, c) }
	if len(whole.checkpoints) < len(s.checkpoints)+len(drop.checkpoints) && s.canJoin() && drop.canJoin() && !slices.ContainsFunc(drop.checkpoints, rivals) {
		return whole
	}
	return nil
}

// placedBeside moves loose files, or a folder that holds no tensors, into the folder of c.
func (s *set) placedBeside(c *checkpoint.Checkpoint) (placed []member, moved bool) {
	neighbours, from := filesOf(c), path.Dir(s.members[0].Name)
	elsewhere := func(m member) bool { return path.Dir(m.Name) != from }
	if len(neighbours) == 0 || slices.ContainsFunc(s.members, elsewhere) || from != loose && s.parts() > 0 {
		return s.members, false
	}
	for _, m := range s.members {
		m.Name = path.Join(path.Dir(neighbours[0].Name), path.Base(m.Name))
		placed = append(placed, m)
	}
	return placed, true
}

func (s *set) parts() int {
	seen := map[*checkpoint.Part]bool{}
	for _, c := range s.checkpoints {
		for _, p := range c.Parts {
			seen[p] = true
		}
	}
	return len(seen)
}

// canJoin is false for a file that is wrong or broken. Among sound ones, its error would go unseen.
func (s *set) canJoin() bool {
	c := s.checkpoints[0]
	if c.Main != nil || diag.CodeOf(c.Err()) == "tokenizer-file" {
		return true
	}
	return !slices.ContainsFunc(c.Parts, func(p *checkpoint.Part) bool { return p.Err != nil }) &&
		(hasOptimizer(c) || slices.ContainsFunc(s.members, func(m member) bool {
			return textName.MatchString(m.Name) || len(c.Parts) > 0 && stateName.MatchString(path.Base(m.Name))
		}))
}

// areRivals reports that the training state of a cannot be that of b: b has its own,
// or it is dlm's, which goes with an adapter, and b is a whole model.
func areRivals(a, b *checkpoint.Checkpoint) bool {
	if a.Part("training_state.pt") != nil && b.Main != nil && core.IdentifyLoRA(b).Role != core.LoRARoleAdapter {
		return true
	}
	return hasOptimizer(a) && hasOptimizer(b) || slices.ContainsFunc(a.Parts, func(p *checkpoint.Part) bool { return b.Part(p.Name) != nil })
}

func isBrokenFile(c *checkpoint.Checkpoint, name string) bool {
	for _, p := range c.Parts {
		for _, file := range p.Files {
			if file.Name == name {
				return p.Err != nil
			}
		}
	}
	return false
}

func hasOptimizer(c *checkpoint.Checkpoint) bool {
	return slices.Contains(c.Roles(), checkpoint.RoleOptimizer)
}
