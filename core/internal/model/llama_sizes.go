package model

import (
	"cmp"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// llamaSizes are read off the shapes. Only the split into heads has to come from elsewhere.
type llamaSizes struct {
	vocab, width, inner, layers int64
	queries, keys               int64 // rows of all heads together
	heads, keyHeads, headSize   int64 // 0 while the split is not known
}

func (l *llama) measure() (llamaSizes, error) {
	var shapes []tensor.Shape
	for _, names := range [][]string{
		{hf.Llama.Embedding}, {"layers.0.self_attn.o_proj.weight"}, {"layers.0.mlp.down_proj.weight"},
		{"layers.0.self_attn.k_proj.weight", "layers.0." + train.StackedQKV, "layers.0." + train.GroupedQKV},
	} {
		p := l.part(names...)
		if p.Tensor == nil {
			return llamaSizes{}, l.missing(names[0])
		}
		if len(p.Shape()) != 2 || p.Elements() == 0 || !p.DType().IsFloat() {
			return llamaSizes{}, refuseOrPlain("wrong-shape", "", "%s is %s %s, and no floating-point matrix", p.Name, p.DType(), p.Shape())
		}
		shapes = append(shapes, p.Shape())
	}
	s := llamaSizes{
		vocab: shapes[0][0], width: shapes[1][0], queries: shapes[1][1], inner: shapes[2][1], keys: shapes[3][0], layers: l.layers,
	}
	if l.part("layers.0.self_attn.k_proj.weight").Tensor == nil {
		s.keys = (s.keys - s.queries) / 2
	}
	return s, nil
}

// refuseSlice notices one rank's share, whose attention is narrower than the model.
func (s llamaSizes) refuseSlice(stated train.Llama) error {
	whole := cmp.Or(stated.Heads*stated.HeadSize, s.width)
	if whole == s.queries || whole%s.queries != 0 {
		return nil
	}
	return diag.Errorf("missing-rank", "Give all the consolidated.NN.pth files together, with params.json.",
		"this is one slice of a Llama on %d model-parallel ranks, and the others are missing", whole/s.queries)
}

// split divides the attention into heads.
func (s *llamaSizes) split(heads int64) error {
	size := s.queries / max(heads, 1)
	wholeHeads := heads > 0 && size*heads == s.queries && size%2 == 0 && s.width%heads == 0
	if !wholeHeads || s.keys <= 0 || s.keys%size != 0 || heads%(s.keys/size) != 0 {
		return diag.Asking(diag.Errorf("bad-n-head", "Give the number of heads that it was trained with (--n-head).",
			"%d rows of queries and %d of keys, at a width of %d, cannot be split into %d attention heads",
			s.queries, s.keys, s.width, heads),
			diag.Ask(option.NHead))
	}
	s.heads, s.keyHeads, s.headSize = heads, s.keys/size, size
	return nil
}

// agree refuses settings that describe another model than the tensors do.
func (s llamaSizes) agree(stated train.Llama) error {
	for _, fact := range []struct {
		name             string
		stated, measured int64
	}{
		{"width", stated.Width, s.width}, {"number of layers", stated.Layers, s.layers},
		{"vocabulary", stated.Vocab, s.vocab}, {"width of the MLP", stated.Inner, s.inner},
		{"head size", stated.HeadSize, s.headSize}, {"number of key heads", stated.KeyHeads, s.keyHeads},
	} {
		if fact.stated != 0 && fact.measured != 0 && fact.stated != fact.measured {
			return refuseOrPlain("config-mismatch", "Check that it belongs to these weights.",
				"%s says that the %s is %d, but the tensors say %d", stated.Source, fact.name, fact.stated, fact.measured)
		}
	}
	return nil
}
