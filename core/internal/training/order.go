package training

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/layer"
	"depickle/core/tensor"
)

// usualOrder lists names of modules and parameters in the order that transformers
// and PEFT define them. Only the order among siblings matters.
var usualOrder = strings.Fields(`
	visual vision_tower vision_model encoder decoder model transformer
	embed_tokens embed_in wte word_embeddings wpe position_embeddings embed_positions token_type_embeddings
	norm1 ln_1 attention self_attn self_attention attn self_attn_layer_norm encoder_attn ln_2 norm2
	intermediate mlp block_sparse_moe feed_forward fc1 fc2 input_layernorm post_attention_layernorm
	self query key value q k v o c_attn query_key_value qkv q_proj k_proj v_proj out_proj o_proj qkv_proj q_norm k_norm output
	gate experts gate_proj gate_up_proj up_proj down_proj c_fc c_proj dense dense_h_to_4h dense_4h_to_h LayerNorm
	weight bias base_layer lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector
	norm ln_f final_layer_norm lm_head score classifier`)

var (
	usualPlace = func() map[string]int {
		places := map[string]int{}
		for i, name := range usualOrder {
			places[name] = i
		}
		return places
	}()
	inputEmbedding = regexp.MustCompile(`embed(?:_[^o]|d|\.)|emb\.|\bw[tp]e\b`)
	// OPT, BART, Whisper, CLIP, GPT-J and GPT-Neo define the query after key and value.
	queryLast = regexp.MustCompile(`(?:coder\.layers|\bh)\.\d+\.`)
)

// inModelOrder sorts tensors as a model would list them: embeddings, layers by
// number, then the rest. safetensors and distributed checkpoints lose that order.
func inModelOrder(tensors []tensor.Named) []tensor.Named {
	type keyed struct {
		tensor.Named
		key []rank
	}
	all := make([]keyed, len(tensors))
	for i, t := range tensors {
		all[i] = keyed{t, ranks(t.Name)}
	}
	slices.SortStableFunc(all, func(a, b keyed) int {
		return slices.CompareFunc(a.key, b.key, func(a, b rank) int { return cmp.Or(cmp.Compare(a.place, b.place), cmp.Compare(a.text, b.text)) })
	})
	sorted := make([]tensor.Named, len(all))
	for i, k := range all {
		sorted[i] = k.Named
	}
	return sorted
}

// A rank places one component of a name among its siblings.
type rank struct {
	place int
	text  string
}

func ranks(name string) []rank {
	stage := 2
	if _, _, _, inLayer := layer.Split(name); inLayer {
		stage = 1
	} else if inputEmbedding.MatchString(name) {
		stage = 0
	}
	key := []rank{{place: stage}}
	for component := range strings.SplitSeq(name, ".") {
		place, usual := usualPlace[component]
		switch {
		case component == "q_proj" && queryLast.MatchString(name):
			place, component = usualPlace["v_proj"], "v_proj, then q_proj"
		case !usual: // By length first, so that 10 follows 9.
			place = len(usualOrder) + len(component)
		}
		key = append(key, rank{place, component})
	}
	return key
}
