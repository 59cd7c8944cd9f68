package checkpoint

import (
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/tensor"
)

// A Role is what a tensor is for, judged by where it lies.
type Role string

// The roles.
const (
	RoleWeights   Role = "weights"
	RoleOptimizer Role = "optimizer"
	RoleOther     Role = "other"
)

// Roles returns the role of each of [Checkpoint.Tensors].
func (c *Checkpoint) Roles() []Role {
	var roles []Role
	for _, p := range c.Parts {
		wrappers, holdsWeights, fallback := p.wrappers(), p.holdsWeights(), roleOf(tree.Leaf{Named: tensor.Named{Name: p.Name}})
		for _, leaf := range p.leaves {
			role := roleOf(leaf)
			switch {
			case len(wrappers) > 0 && strings.HasPrefix(leaf.Name, wrappers[0]+".") && !leaf.Unsaved:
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

func roleOf(leaf tree.Leaf) Role {
	if leaf.Optimizer {
		return RoleOptimizer
	}
	switch word := strings.ToLower(stateName.FindString(leaf.Name)); {
	case word == "":
		return RoleWeights
	case strings.Contains(word, "optim") || strings.Contains(word, "exp_avg"):
		return RoleOptimizer
	}
	return RoleOther
}
