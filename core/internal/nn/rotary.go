package nn

import (
	"cmp"
	"math"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// A rotary embedding turns each pair of a head's dimensions by the token's position times a frequency.
// As in transformers, a pair is one dimension of the head's first half and the same of its second.
type rotary struct {
	frequencies []float64
	gain        float64 // of the turned vector
}

// anglesOf returns, for each token of the pass, the cosines of its pairs and then their sines.
func (p *pass) anglesOf(r *rotary) kernel.Grid {
	if angles, known := p.angles[r]; known {
		return angles
	}
	pairs := len(r.frequencies)
	angles := kernel.NewGrid(len(p.positions), 2*pairs)
	p.eachRow(angles, func(token int) {
		row := angles.Row(token)
		for i, frequency := range r.frequencies {
			// Models are trained on angles that were rounded to float32, which shows at far positions.
			sin, cos := math.Sincos(float64(float32(p.positions[token]) * float32(frequency)))
			row[i], row[pairs+i] = float32(r.gain*cos), float32(r.gain*sin)
		}
	})
	p.angles[r] = angles
	return angles
}

func (p *pass) rotate(x kernel.Grid, r *rotary) {
	angles, pairs := p.anglesOf(r), len(r.frequencies)
	p.eachRow(x, func(token int) {
		cosines, sines := angles.Row(token)[:pairs], angles.Row(token)[pairs:]
		for head := range slices.Chunk(x.Row(token), p.headDim) {
			front, back := head[:pairs], head[pairs:]
			for i, cos := range cosines {
				front[i], back[i] = front[i]*cos-back[i]*sines[i], back[i]*cos+front[i]*sines[i]
			}
		}
	})
}

// A rope says how a family reads the settings of a rotary. The zero value is Llama's way.
type rope struct {
	layerType     string // under which rope_parameters has them, if it has one set for each type
	thetaKey      string // of transformers 4, if that is not rope_theta; then rope_scaling does not apply either
	partial       bool   // partial_rotary_factor applies
	longByAnyName bool   // the types su and yarn mean longrope
}

// ropeSettings are rope_parameters, or the rope_scaling of transformers 4, together with what it kept beside that.
type ropeSettings struct {
	*builder
	rope
	own tree.Node
}

func (s ropeSettings) get(key string) tree.Node {
	if value := s.own.Get(key); value.IsSet() {
		return value
	}
	if key == "rope_theta" {
		key = cmp.Or(s.thetaKey, key)
	}
	return s.setting(key)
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
	"default":  func(ropeSettings, *rotary) {},
	"dynamic":  func(ropeSettings, *rotary) {}, // It starts past max_position_embeddings, and no pass goes there.
	"linear":   scaleLinear,
	"llama3":   scaleLlama3,
	"yarn":     scaleYaRN,
	"longrope": scaleLongRoPE,
}

// rotary returns the same one for all layers that ask alike.
func (b *builder) rotary(how rope) *rotary {
	if b.err == nil && b.rotaries[how] == nil { // After an error, no tensor has confirmed the size of a head.
		b.rotaries[how] = b.ropeSettings(how).rotary()
	}
	return b.rotaries[how]
}

func (b *builder) ropeSettings(how rope) ropeSettings {
	key, own := "rope_parameters", b.setting("rope_parameters")
	if how.layerType != "" {
		b.refuseUnless(key, own.Len() == 0 || own.Get(fullLayer).Exists() || own.Get(slidingLayer).Exists())
		own = own.Get(how.layerType)
	}
	if b.setting("rope_scaling").Len() > 0 && how.thetaKey == "" {
		key, own = "rope_scaling", b.setting("rope_scaling")
	}
	perLayerType := own.Get(fullLayer).Exists() || own.Get(slidingLayer).Exists()
	b.refuseUnless(key, !own.IsSet() || own.Kind() == tree.Dict && !perLayerType)
	return ropeSettings{b, how, own}
}

func (s ropeSettings) rotary() *rotary {
	part := s.numberOr("partial_rotary_factor", 1)
	turned := int(float64(s.network.headDim) * min(part, 1))
	if part != 1 && (!s.partial || part > 1 || turned < 2 || turned%2 != 0) {
		s.refuse("partial_rotary_factor", s.get("partial_rotary_factor"))
	}
	r := &rotary{frequencies: make([]float64, turned/2), gain: 1}
	for i := range r.frequencies {
		r.frequencies[i] = math.Pow(s.theta(), -float64(i)/float64(len(r.frequencies)))
	}
	if stretch := scalings[s.kind()]; stretch != nil {
		stretch(s, r)
	} else {
		s.refuse("rope_type", s.statedKind())
	}
	return r
}

func (s ropeSettings) statedKind() tree.Node {
	for _, key := range []string{"rope_type", "type"} {
		if s.own.Get(key).IsSet() {
			return s.own.Get(key)
		}
	}
	return tree.Of("default")
}

// kind is a key of scalings, if the config has a known one.
func (s ropeSettings) kind() string {
	name, _ := s.statedKind().Text()
	if s.longByAnyName && (name == "su" || name == "yarn") {
		return "longrope"
	}
	return name
}

func (s ropeSettings) yarnFactor() float64 {
	return s.numberOr("factor", float64(s.network.Context)/s.trainedContext())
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
	factor := s.yarnFactor()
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

// scaleLongRoPE has a factor for each pair. Past the trained context transformers switches every
// token to other factors, which no cache survives, so the model's context ends there.
func scaleLongRoPE(s ropeSettings, r *rotary) {
	trained, factors := s.trainedContext(), s.own.Get("short_factor")
	if key := "original_max_position_embeddings"; s.setting(key).IsSet() { // For this one the outer key wins.
		trained = s.builder.number(key)
	}
	if factors.Len() != len(r.frequencies) {
		s.failSetting("longrope's short_factor", factors, "a list of "+human.Count(len(r.frequencies), "number"))
		return
	}
	for i := range r.frequencies {
		r.slow(i, s.positive("short_factor", factors.At(i)), 1)
	}
	stretch := max(s.numberOr("factor", float64(s.network.Context)/trained), 1)
	r.gain = s.numberOr("attention_factor", math.Sqrt(1+math.Log(stretch)/math.Log(trained)))
	s.network.Context = int(max(min(float64(s.network.Context), trained), 1))
}
