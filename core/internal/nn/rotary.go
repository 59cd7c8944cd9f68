package nn

import (
	"math"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tree"
)

// A rotary embedding turns each pair of a head's dimensions by the token's position times a frequency.
// As in transformers, a pair is one dimension of the head's first half and the same of its second.
type rotary struct {
	frequencies []float64
	gain        float64 // of the turned vector
}

// angles returns, for each token of the pass, the cosines of its pairs and then their sines.
func (p *pass) angles(r rotary) kernel.Grid {
	pairs := len(r.frequencies)
	angles := p.grid(2 * pairs)
	p.eachRow(angles, func(token int) {
		row := angles.Row(token)
		for i, frequency := range r.frequencies {
			// Models are trained on angles that were rounded to float32, which shows at far positions.
			sin, cos := math.Sincos(float64(float32(p.start+token) * float32(frequency)))
			row[i], row[pairs+i] = float32(r.gain*cos), float32(r.gain*sin)
		}
	})
	return angles
}

func (p *pass) rotate(x, angles kernel.Grid) {
	pairs := angles.Cols / 2
	p.eachRow(x, func(token int) {
		cosines, sines := angles.Row(token)[:pairs], angles.Row(token)[pairs:]
		for head := range slices.Chunk(x.Row(token), 2*pairs) {
			front, back := head[:pairs], head[pairs:]
			for i, cos := range cosines {
				front[i], back[i] = front[i]*cos-back[i]*sines[i], back[i]*cos+front[i]*sines[i]
			}
		}
	})
}

// ropeSettings are rope_parameters, or the rope_scaling of transformers 4, together with what it kept beside that.
type ropeSettings struct {
	*builder
	own tree.Node
}

func (s ropeSettings) get(key string) tree.Node {
	if value := s.own.Get(key); value.IsSet() {
		return value
	}
	return s.config.Get(key)
}

func (s ropeSettings) number(key string) float64 { return s.positive(key, s.get(key)) }

func (s ropeSettings) numberOr(key string, otherwise float64) float64 {
	if !s.get(key).IsSet() {
		return otherwise
	}
	return s.number(key)
}

func (s ropeSettings) theta() float64 { return s.numberOr("rope_theta", 10000) }

func (s ropeSettings) trainedContext() float64 {
	return s.numberOr("original_max_position_embeddings", float64(s.network.Context))
}

// scalings stretch the frequencies for a longer context than the model was first trained on.
var scalings = map[string]func(ropeSettings, *rotary){
	"default": func(ropeSettings, *rotary) {},
	"dynamic": func(ropeSettings, *rotary) {}, // It starts past max_position_embeddings, and no pass goes there.
	"linear":  scaleLinear,
	"llama3":  scaleLlama3,
	"yarn":    scaleYaRN,
}

func (b *builder) rotary() rotary {
	if b.err != nil {
		return rotary{} // No tensor has confirmed the size of a head.
	}
	key := "rope_scaling"
	if b.config.Get(key).Len() == 0 {
		key = "rope_parameters"
	}
	s := ropeSettings{b, b.config.Get(key)}
	perLayerType := s.own.Get("full_attention").Exists() || s.own.Get("sliding_attention").Exists()
	b.refuseUnless(key, !s.own.IsSet() || s.own.Kind() == tree.Dict && !perLayerType)
	if s.numberOr("partial_rotary_factor", 1) != 1 {
		b.refuse("partial_rotary_factor", s.get("partial_rotary_factor"))
	}

	r := rotary{frequencies: make([]float64, b.network.headDim/2), gain: 1}
	for i := range r.frequencies {
		r.frequencies[i] = math.Pow(s.theta(), -float64(i)/float64(len(r.frequencies)))
	}
	kind := tree.Of("default")
	for _, name := range []string{"type", "rope_type"} {
		if s.own.Get(name).IsSet() {
			kind = s.own.Get(name)
		}
	}
	name, _ := kind.Text()
	if scale := scalings[name]; scale != nil {
		scale(s, &r)
	} else {
		b.refuse("rope_type", kind)
	}
	return r
}

// slow divides frequency i by factor if share is 1 or more, keeps it if share is 0 or less, and blends the two between.
func (r *rotary) slow(i int, factor, share float64) {
	share = min(max(share, 0), 1)
	r.frequencies[i] *= 1 - share + share/factor
}

func scaleLinear(s ropeSettings, r *rotary) {
	for i := range r.frequencies {
		r.slow(i, s.number("factor"), 1)
	}
}

// scaleLlama3 slows the pairs that turned only a few times within the trained context.
func scaleLlama3(s ropeSettings, r *rotary) {
	few, many := s.number("low_freq_factor"), s.number("high_freq_factor")
	for i, frequency := range r.frequencies {
		turns := s.trainedContext() * frequency / (2 * math.Pi)
		r.slow(i, s.number("factor"), (many-turns)/(many-few))
	}
}

// scaleYaRN does the same by a ramp over the pairs' numbers, and sharpens attention to make up for the longer context.
func scaleYaRN(s ropeSettings, r *rotary) {
	pairs := float64(len(r.frequencies))
	pairThatTurns := func(turns float64) float64 {
		return pairs * math.Log(s.trainedContext()/(2*math.Pi*turns)) / math.Log(s.theta())
	}
	low, high := pairThatTurns(s.numberOr("beta_fast", 32)), pairThatTurns(s.numberOr("beta_slow", 1))
	if truncate, stated := s.own.Get("truncate").Bool(); truncate || !stated {
		low, high = math.Floor(low), math.Ceil(high)
	}
	low, high = max(low, 0), min(high, 2*pairs-1)
	if low == high {
		high += 0.001
	}
	factor := s.numberOr("factor", float64(s.network.Context)/s.trainedContext())
	for i := range r.frequencies {
		r.slow(i, factor, (float64(i)-low)/(high-low))
	}

	gainFor := func(weight float64) float64 { return 1 + 0.1*weight*math.Log(max(factor, 1)) }
	r.gain = gainFor(1)
	above, _ := s.own.Get("mscale").Float()
	below, _ := s.own.Get("mscale_all_dim").Float()
	if above != 0 && below != 0 {
		r.gain = gainFor(above) / gainFor(below)
	}
	r.gain = s.numberOr("attention_factor", r.gain)
}
