package train

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
)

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

// A ranked tensor has its sort key. It is adrift if it may lie before, among or after the layers.
type ranked struct {
	tensor.Named
	key    []rank
	adrift bool
}

// A rank places one component of a name among its siblings.
type rank struct {
	place   int
	text    string
	unknown bool
}

// doubtful returns those of the sorted tensors of one shape whose order is a guess.
func doubtful(all []ranked, alike []int) (found []int) {
	if len(alike) > 1 && slices.ContainsFunc(alike, func(i int) bool { return all[i].adrift }) {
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
		r.adrift = len(o.towers) > 0 && !closing.MatchString(t.Name)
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
