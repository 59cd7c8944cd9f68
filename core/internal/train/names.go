package train

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/internal/human"
)

// InferNames names the parameters for which the optimizer has only ids, by the order
// and shapes of the weights. It reports whether it had to assume an order among the
// parameter groups, and the reason to give for any that are left without a name.
func InferNames(c *checkpoint.Checkpoint, params []Param) (acrossGroups bool, whyNot string) {
	if !slices.ContainsFunc(params, func(p Param) bool { return p.Name == "" && p.State.Exists() }) {
		return false, ""
	}
	weights, whyNot := trainableWeights(c)
	m := newMatcher(params, weights)
	m.matchByOrder()
	return m.matchByCount(), whyNot
}

var buffers = regexp.MustCompile(`\.(running_mean|running_var|inv_freq|masked_bias|attn\.bias)$`)

// trainableWeights returns, in the model's order, the weights that may have
// optimizer state, and the reason to give if they do not name every parameter.
func trainableWeights(c *checkpoint.Checkpoint) (weights []tensor.Named, whyNot string) {
	main := c.Main
	if main == nil {
		return nil, "there are no weights to match them with"
	}
	all, err := c.Weights("")
	if err != nil {
		return nil, main.Name + " cannot be read as weights"
	}
	for _, t := range all.Tensors {
		if t.DType().IsFloat() && !buffers.MatchString(t.Name) {
			weights = append(weights, t)
		}
	}
	if !strings.HasPrefix(strings.ToLower(main.Format), "torch") {
		weights = inModelOrder(weights)
	}
	return weights, fmt.Sprintf("their order and shapes do not single out any of the %s in %s",
		human.Count(len(weights), "tensor"), main.Name)
}

// A matcher pairs parameters with weights. It names only those for which a single choice remains.
type matcher struct {
	groups  [][]*item
	weights []*item
}

// An item is a parameter or a weight.
type item struct {
	shape string // empty for a parameter without state, which fits any weight
	name  *string
	taken bool
}

func newMatcher(params []Param, weights []tensor.Named) *matcher {
	m, recorded := &matcher{}, map[string]bool{}
	for i, p := range params {
		if i == 0 || p.Group != params[i-1].Group {
			m.groups = append(m.groups, nil)
		}
		recorded[p.Name] = true
		it := &item{name: &params[i].Name, taken: p.Name != ""}
		if shape, ok := p.Shape(); ok {
			it.shape = shape.String()
		}
		m.groups[len(m.groups)-1] = append(m.groups[len(m.groups)-1], it)
	}
	for _, w := range weights {
		m.weights = append(m.weights, &item{shape: w.Shape().String(), name: &w.Name, taken: recorded[w.Name]})
	}
	return m
}

func pair(param, weight *item) { *param.name, param.taken, weight.taken = *weight.name, true, true }

func free(items []*item) []*item {
	return slices.DeleteFunc(slices.Clone(items), func(it *item) bool { return it.taken })
}

// matchByOrder relies on each group listing its parameters in the model's order. It
// fits a group into the weights as early and as late as it can; a parameter that lands
// on the same weight both times has no other place. What one group takes may settle another.
func (m *matcher) matchByOrder() {
	const rounds, mostWork = 3, 10_000_000
	if len(m.groups)*len(m.weights) > mostWork {
		return
	}
	for range rounds {
		for _, group := range m.groups {
			params, weights := free(group), free(m.weights)
			early := fit(params, weights)
			slices.Reverse(params)
			slices.Reverse(weights)
			late := fit(params, weights)
			for p, weight := range early {
				if late[p] == weight {
					pair(p, weight)
				}
			}
		}
	}
}

// fit gives each parameter the next weight of its shape. It returns nil if the weights run out.
func fit(params, weights []*item) map[*item]*item {
	places := make(map[*item]*item, len(params))
	for _, p := range params {
		i := slices.IndexFunc(weights, func(w *item) bool { return p.shape == "" || w.shape == p.shape })
		if i < 0 {
			return nil
		}
		places[p], weights = weights[i], weights[i+1:]
	}
	return places
}

// matchByCount pairs what is left of a shape, if there are as many parameters as
// weights. It reports whether that had to assume an order among the groups.
func (m *matcher) matchByCount() (acrossGroups bool) {
	params, weights, groups := map[string][]*item{}, map[string][]*item{}, map[string][]int{}
	for i, group := range m.groups {
		for _, p := range free(group) {
			params[p.shape], groups[p.shape] = append(params[p.shape], p), append(groups[p.shape], i)
		}
	}
	for _, w := range free(m.weights) {
		weights[w.shape] = append(weights[w.shape], w)
	}
	for shape, alike := range weights {
		if len(alike) != len(params[shape]) {
			continue
		}
		for i, w := range alike {
			pair(params[shape][i], w)
		}
		acrossGroups = acrossGroups || len(slices.Compact(groups[shape])) > 1
	}
	return acrossGroups
}
