package convert

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/internal/format/pyjson"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
	"depickle/internal/human"
	"depickle/internal/progress"
)

// checkAgainstConfig derives what GPT2LMHeadModel expects from the config.json
// that was stored, and holds the stored header against it.
func (m *gpt2) checkAgainstConfig(_ context.Context, written *export.Written) (export.Check, error) {
	config, err := pyjson.Read(written.Files["config.json"])
	if err != nil {
		return export.Check{}, err
	}
	size := func(key string) int64 {
		value, _ := config.Get(key).Int()
		return value
	}
	s := sizes{vocab: size("vocab_size"), positions: size("n_positions"), width: size("n_embd"), inner: size("n_inner"), layers: size("n_layer")}
	if s.inner == 0 {
		s.inner = 4 * s.width
	}
	expected := map[string]tensor.Shape{}
	for _, p := range s.parameters() {
		expected[m.prefix+p.name] = p.shape
	}
	if tied, stated := config.Get("tie_word_embeddings").Bool(); stated && !tied {
		expected[headName] = tensor.Shape{s.vocab, s.width}
	}
	for name, shape := range expected {
		if t := written.Tensors[name]; t == nil || !slices.Equal(t.Shape(), shape) {
			return export.Check{}, export.Failure("GPT2LMHeadModel expects %s with the shape %s", name, shape)
		}
	}
	if extra := len(written.Tensors) - len(expected); extra != 0 {
		return export.Check{}, export.Failure("GPT2LMHeadModel has no place for %s", human.Count(extra, "tensor"))
	}
	return export.Check{
		Title:  "Fits GPT2LMHeadModel",
		Detail: fmt.Sprintf("The %d names and shapes are exactly those that it expects for the config.json that was written.", len(expected)),
	}, nil
}

// typedSettings are those that GPT2Config refuses to load with a value of another type, None included.
var typedSettings = []struct {
	keys, wanted string
	kinds        []tree.Kind
}{
	{"resid_pdrop embd_pdrop attn_pdrop summary_first_dropout", "a number", []tree.Kind{tree.Float, tree.Int}},
	{"layer_norm_epsilon initializer_range", "a float", []tree.Kind{tree.Float}},
	{"activation_function summary_type", "a name", []tree.Kind{tree.Text}},
	{
		"scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn add_cross_attention use_cache summary_use_proj summary_proj_to_labels",
		"true or false", []tree.Kind{tree.Bool},
	},
}

func checkTypes(config tree.Node) error {
	for _, typed := range typedSettings {
		for key := range strings.FieldsSeq(typed.keys) {
			if value := config.Get(key); value.Exists() && !slices.Contains(typed.kinds, value.Kind()) {
				return finding.Problemf("bad-config", "Give a config.json that sets it. "+fixPlain,
					"the config gives %s as %s, and transformers needs %s", key, tree.Repr(value, 40), typed.wanted)
			}
		}
	}
	return nil
}

// checkMasks makes sure that leaving the masks out changes nothing: a model
// trained with a sliding window has the same names, and another mask.
func (m *gpt2) checkMasks(ctx context.Context, _ *export.Written) (export.Check, error) {
	seen := map[uint32]bool{}
	for _, mask := range m.masks {
		checksum, shape := mask.Checksum(), mask.Shape()
		if mask.Elements() <= 1 || checksum != 0 && seen[checksum] { // masked_bias is a scalar.
			continue
		}
		seen[checksum] = true
		side := shape[len(shape)-1]
		causal := mask.Elements() == side*side
		err := mask.Values(progress.Muted(ctx), func(first int64, values []float64) {
			row, column := first/side, first%side
			for _, value := range values {
				causal = causal && (column <= row && value == 1 || column > row && value == 0)
				if column++; column == side {
					row, column = row+1, 0
				}
			}
		})
		if err != nil {
			return export.Check{}, fmt.Errorf("tensor %s: %w", mask.Name, err)
		}
		if !causal {
			return export.Check{}, finding.Problemf("not-causal", fixPlain,
				"%s is not the plain causal mask, so GPT2LMHeadModel would attend differently", mask.Name)
		}
	}
	return export.Check{Title: "Masks are causal", Detail: "The masks that were left out are the plain lower triangle that transformers builds."}, nil
}
