package train

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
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

// usualOrder lists names of modules and parameters in the order that transformers
// and PEFT define them. Only the order among siblings matters.
var usualOrder = strings.Fields(`
	visual vision_tower vision_model encoder decoder model language_model transformer
	embed_tokens embed_in wte word_embeddings word_embeddings_layernorm wpe position_embeddings embed_positions token_type_embeddings
	norm1 ln_1 attention self_attn self_attention SelfAttention EncDecAttention DenseReluDense attn
	self_attn_layer_norm encoder_attn encoder_attn_layer_norm ln_2 norm2 intermediate mlp block_sparse_moe feed_forward fc1 fc2
	input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm
	self query key value q k v o c_attn query_key_value qkv q_proj k_proj v_proj o_proj qkv_proj out_proj q_norm k_norm output
	gate experts gate_proj gate_up_proj up_proj down_proj c_fc c_proj dense dense_h_to_4h dense_4h_to_h LayerNorm
	weight bias transform ` + adapter.DefinitionOrder + `
	norm ln_f layernorm_embedding layer_norm post_layernorm final_layer_norm final_layernorm pooler cls lm_head embed_out score classifier`)

// exceptions move a module in the families that are known by a name.
var exceptions = []struct {
	family        *regexp.Regexp
	module, after string
}{
	{regexp.MustCompile(`gpt_neox\.|word_embeddings_layernorm`), "input_layernorm", "ln_1"},
	{regexp.MustCompile(`gpt_neox\.`), "post_attention_layernorm", "input_layernorm"},
	{regexp.MustCompile(`word_embeddings_layernorm`), "post_attention_layernorm", "self_attention"},
}

var (
	// OPT, BART, Whisper, CLIP, GPT-J, GPT-Neo and BioGPT define the query after key and value.
	queryLast = regexp.MustCompile(`(?:(?:coder|biogpt)\.layers|\bh)\.\d+\.`)
	// What follows the layers, and what precedes them. OPT defines its last norm first.
	closing = regexp.MustCompile(`\b(norm|ln_f|layer_norm|layernorm_embedding|post_layernorm|` +
		`final_layer_?norm|pooler|cls|lm_head|embed_out|score|classifier)\.`)
	opening = regexp.MustCompile(`(?:\b|_)(?:embed(?:_[^o]|dings|\.)|embedding\.[^wb])|emb\.|\b(?:w[tp]e|shared)\.|` +
		`^model\.decoder\.final_layer_norm`)
)

// inModelOrder sorts tensors as a model would list them: embeddings, layers by number, then
// the rest. safetensors and distributed checkpoints lose that order. A tensor loses its
// name if it could trade places with another of its shape, because a module is unknown.
func inModelOrder(tensors []tensor.Named) []tensor.Named {
	model := newOutline(tensors)
	all := make([]ranked, len(tensors))
	for i, t := range tensors {
		all[i] = model.rank(t)
	}
	slices.SortStableFunc(all, func(a, b ranked) int {
		return slices.CompareFunc(a.key, b.key, func(a, b rank) int {
			return cmp.Or(cmp.Compare(a.place, b.place), cmp.Compare(a.text, b.text))
		})
	})
	sorted, byShape := make([]tensor.Named, len(all)), map[string][]int{}
	for i, r := range all {
		shape := r.Shape().String()
		sorted[i], byShape[shape] = r.Named, append(byShape[shape], i)
	}
	for _, alike := range byShape {
		for _, i := range doubtful(all, alike) {
			sorted[i].Name = ""
		}
	}
	return sorted
}

// A ranked tensor has its sort key. It is unplaced if it may lie before, among or after the layers.
type ranked struct {
	tensor.Named
	key      []rank
	unplaced bool
}

// A rank places one component of a name among its siblings.
type rank struct {
	place   int
	text    string
	unknown bool
}

// doubtful returns those of the sorted tensors of one shape whose order is a guess.
func doubtful(all []ranked, alike []int) (found []int) {
	if len(alike) > 1 && slices.ContainsFunc(alike, func(i int) bool { return all[i].unplaced }) {
		return alike
	}
	// forks[n] is the depth at which tensor n parts from the one before.
	forks := make([]int, len(alike))
	for n := 1; n < len(alike); n++ {
		a, b := all[alike[n-1]].key, all[alike[n]].key
		for forks[n] < min(len(a), len(b))-1 && a[forks[n]] == b[forks[n]] {
			forks[n]++
		}
	}
	for n := 1; n < len(alike); n++ {
		if depth := forks[n]; all[alike[n-1]].key[depth].unknown || all[alike[n]].key[depth].unknown {
			first, end := n-1, n+1
			for first > 0 && forks[first] >= depth {
				first--
			}
			for end < len(alike) && forks[end] >= depth {
				end++
			}
			found, n = append(found, alike[first:end]...), end-1
		}
	}
	return found
}

// An outline is what all the names of a model tell about the place of each.
type outline struct {
	places map[string]int
	towers []string // the modules that hold a stack of layers, such as "model.encoder."; inner ones first
}

func newOutline(tensors []tensor.Named) outline {
	const mostTowers = 16
	order, o := slices.Clone(usualOrder), outline{places: map[string]int{}}
	for _, e := range exceptions {
		if slices.ContainsFunc(tensors, func(t tensor.Named) bool { return e.family.MatchString(t.Name) }) {
			order = slices.DeleteFunc(order, func(name string) bool { return name == e.module })
			order = slices.Insert(order, slices.Index(order, e.after)+1, e.module)
		}
	}
	for i, name := range order {
		o.places[name] = i
	}
	for _, t := range tensors {
		stack, _, _, inLayer := tensor.SplitLayer(t.Name)
		tower := stack[:strings.LastIndexByte(stack, '.')+1]
		if inLayer && len(o.towers) < mostTowers && !slices.Contains(o.towers, tower) {
			o.towers = append(o.towers, tower)
		}
	}
	slices.SortFunc(o.towers, func(a, b string) int { return len(b) - len(a) })
	return o
}

func (o outline) rank(t tensor.Named) ranked {
	const before, among, after = 0, 1, 2
	r, stage, rest := ranked{Named: t}, after, t.Name
	switch {
	case tensor.PlaceOf(t.Name).Exists():
		stage = among
	case opening.MatchString(t.Name):
		stage = before
	default:
		r.unplaced = len(o.towers) > 0 && !closing.MatchString(t.Name)
	}
	if i := slices.IndexFunc(o.towers, func(tower string) bool { return strings.HasPrefix(t.Name, tower) }); i >= 0 {
		r.key, rest = o.appendRanks([]rank{{place: among}}, o.towers[i], false), t.Name[len(o.towers[i]):]
	}
	r.key = o.appendRanks(append(r.key, rank{place: stage}), rest, queryLast.MatchString(t.Name))
	return r
}

func (o outline) appendRanks(key []rank, path string, queryIsLast bool) []rank {
	for component := range strings.SplitSeq(path, ".") {
		place, usual := o.places[component]
		if number, err := strconv.Atoi(component); err == nil {
			place, usual = number, true
		} else if component == "q_proj" && queryIsLast {
			place, component = o.places["v_proj"], "v_proj, then q_proj"
		} else if !usual {
			place = len(usualOrder)
		}
		key = append(key, rank{place, component, !usual})
	}
	return key
}
