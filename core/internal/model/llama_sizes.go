package model

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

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
		{llamaEmbedding}, {"layers.0.self_attn.o_proj.weight"}, {"layers.0.mlp.down_proj.weight"},
		{"layers.0.self_attn.k_proj.weight", "layers.0." + train.StackedQKV, "layers.0." + train.GroupedQKV},
	} {
		p := l.part(names...)
		if p.Tensor == nil {
			return llamaSizes{}, l.missing(names[0])
		}
		if len(p.Shape()) != 2 || p.Elements() == 0 || !p.DType().IsFloat() {
			return llamaSizes{}, misfitf("wrong-shape", "", "%s is %s %s, and no floating-point matrix", p.Name, p.DType(), p.Shape())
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
			return misfitf("config-mismatch", "Check that it belongs to these weights.",
				"%s says that the %s is %d, but the tensors say %d", stated.Source, fact.name, fact.stated, fact.measured)
		}
	}
	return nil
}

// readRotaryTable returns what older torchtitan's freqs_cis shows. Its row for position 1 holds one turn
// for each pair of a head, by the angle theta^(-pair/pairs). That gives the head size, and theta.
func (l *llama) readRotaryTable(ctx context.Context, queries int64) (train.Llama, error) {
	at := slices.IndexFunc(l.tables, func(t tensor.Named) bool {
		return strings.HasSuffix(t.Name, "freqs_cis") && t.DType() == tensor.C64 && len(t.Shape()) == 2 && t.Shape()[0] > 1
	})
	if at < 0 {
		return train.Llama{}, nil
	}
	table := l.tables[at]
	pairs := table.Shape()[1]
	const mostPairs = 4096
	if pairs == 0 || pairs > mostPairs || queries%(2*pairs) != 0 {
		return train.Llama{}, nil
	}
	shown := train.Llama{Source: table.Name, Heads: queries / (2 * pairs), Context: table.Shape()[0]}
	rows, err := table.Head(ctx, tensor.C64.Bytes(2*pairs))
	if err != nil {
		return shown, fmt.Errorf("tensor %s: %w", table.Name, err)
	}
	part := func(i int64) float64 {
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(rows[4*(2*pairs+i):])))
	}
	angles := make([]float64, pairs)
	for i := range pairs {
		angles[i] = math.Atan2(part(2*i+1), part(2*i))
	}
	if theta, ok := rotaryBase(angles); ok {
		shown.Stated = train.Numerics{Theta: theta, Scaling: train.Scaling{Kind: train.Unscaled}}
	}
	return shown, nil
}

// frequenciesRuleOut holds a base against Meta's rope.freqs, whose 16 bits are too few to give one.
func (l *llama) frequenciesRuleOut(ctx context.Context, theta float64) (ruledOut bool) {
	for _, t := range l.tables {
		if t.Name != "rope.freqs" {
			continue
		}
		// A table that cannot be read rules out nothing, and is not written.
		_ = t.Values(tensor.WithoutProgress(ctx), func(first int64, angles []float64) {
			for i, angle := range angles {
				ratio := angle * math.Pow(theta, float64(first+int64(i))/float64(t.Elements()))
				ruledOut = ruledOut || angle > 0 && math.Abs(ratio-1) > 0.02
			}
		})
	}
	return ruledOut
}

// rotaryBase returns the roundest base that gives all the angles, to float32's precision. Scaled ones have none.
func rotaryBase(angles []float64) (theta float64, ok bool) {
	pairs := float64(len(angles))
	if pairs < 2 {
		return 0, false
	}
	estimate := math.Pow(angles[len(angles)-1], -pairs/(pairs-1))
	for digits := range 7 {
		theta, _ = strconv.ParseFloat(strconv.FormatFloat(estimate, 'e', digits, 64), 64)
		fits := theta > 1
		for i, angle := range angles {
			fits = fits && math.Abs(angle*math.Pow(theta, float64(i)/pairs)-1) < 3e-6
		}
		if fits {
			return theta, true
		}
	}
	return 0, false
}
