package nn

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
)

// transformers 4 leaves tie_word_embeddings out of config.json when it is on.
func TestAHeadMayBeTiedByDefault(t *testing.T) {
	for _, name := range []string{"forward/gemma3", "forward/smollm3"} {
		m := describe(t, name, "")
		m.Config = m.Config.Without(hf.TieKey)
		m.Params = slices.DeleteFunc(m.Params, func(p model.Param) bool { return p.Name == hf.Head })
		if _, err := new(Store).New(m); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// The log-probabilities are those of transformers 5.17, with the two layers swapped alike.
func TestADenseLayerMayFollowExperts(t *testing.T) {
	m := describe(t, "forward/qwen3-moe", `"mlp_only_layers": [1]`)
	for i, p := range m.Params {
		m.Params[i].Name = strings.NewReplacer("layers.0", "layers.1", "layers.1", "layers.0").Replace(p.Name)
	}
	got := must(must(new(Store).New(m)).ScoreWith(t.Context(), nil, 4, Text{IDs: []int{1, 2, 3, 4}}))
	if diff := cmp.Diff([]float32{-3.727348, -4.357941, -5.037171}, got, closely); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
