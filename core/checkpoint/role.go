package checkpoint

import (
	"slices"
	"strings"

	"depickle/core/internal/assemble"
)

// A Role is what a tensor is for, judged by where it lies.
type Role = assemble.Role

// The roles.
const (
	RoleWeights   = assemble.Weights
	RoleOptimizer = assemble.Optimizer
	RoleOther     = assemble.Other
)

// Roles returns the role of each of [Checkpoint.Tensors].
func (c *Checkpoint) Roles() []Role {
	var roles []Role
	for _, p := range c.Parts {
		roles = slices.Grow(roles, len(p.Leaves))
		wrappers, holdsWeights, fallback := p.WrapperKeys(), p == c.Main || p.HoldsWeights(), assemble.RoleOfName(p.Name)
		if c.Main != nil && p != c.Main {
			wrappers, holdsWeights = nil, false
		}
		for _, leaf := range p.Leaves {
			role := assemble.RoleOf(leaf)
			switch {
			case len(wrappers) > 0 && strings.HasPrefix(leaf.Name, wrappers[0]+".") && !leaf.Unsaved && !leaf.Optimizer:
				role = RoleWeights
			case role == RoleWeights && !holdsWeights && fallback == RoleOptimizer:
				role = RoleOptimizer
			case role == RoleWeights && (!holdsWeights || len(wrappers) > 0 || leaf.Unsaved):
				role = RoleOther
			}
			roles = append(roles, role)
		}
	}
	return roles
}
