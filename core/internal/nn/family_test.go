package nn

import (
	"slices"
	"testing"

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
