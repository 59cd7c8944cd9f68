package checkpoint

import (
	"path"
	"slices"
	"strings"

	"depickle/core/internal/assemble"
	"depickle/core/internal/tree"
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
		roles = slices.Grow(roles, len(p.leaves))
		wrappers, holdsWeights, fallback := p.wrappers(), p == c.Main || p.holdsWeights(), roleOfName(p.Name)
		if c.Main != nil && p != c.Main {
			wrappers, holdsWeights = nil, false
		}
		for _, leaf := range p.leaves {
			role := roleOf(leaf)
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

func roleOf(leaf tree.Leaf) Role {
	if leaf.Optimizer {
		return RoleOptimizer
	}
	role := roleOfName(leaf.Name)
	if role == RoleOther && slices.Contains(layerTensors, path.Ext(leaf.Name)) { // down_sampler.conv.weight
		return RoleWeights
	}
	return role
}

// layerTensors end the names of a layer's tensors, whatever the layer is called.
var layerTensors = []string{".weight", ".bias", ".running_mean", ".running_var", ".num_batches_tracked"}

func roleOfName(name string) Role { return Role(assemble.RoleOfName(name)) }
