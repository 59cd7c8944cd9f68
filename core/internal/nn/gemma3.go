package nn

import (
	"cmp"
	"context"
	"math"
	"slices"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Gemma 3 has a norm after attention and MLP as well as before, and mostly layers that see a window, with a rotary of their own.
var _ = register(&Family{
	Name: "Gemma 3", ModelType: "gemma3_text", prefix: "model.", buffers: rotaryBuffer, build: buildGemma3,
	ropeTheta: 1e6,
	gguf: llamaCpp{
		architecture: "gemma3", biases: qkvBiases, ollamaTokenizer: "llama", describe: describeGemma3,
		modules: llamaModulesWith(map[string]string{
			"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm",
		}),
	},
})

var gemma3Full, gemma3Sliding = rope{layerType: fullLayer}, rope{layerType: slidingLayer, thetaKey: "rope_local_base_freq"}

func buildGemma3(b *builder) {
	b.readLlamaSizes()
	b.normOffset, b.network.embeddingScale = 1, float32(math.Sqrt(float64(b.network.width)))
	b.refuseUnless("use_bidirectional_attention", !b.is("use_bidirectional_attention"))
	for _, key := range []string{"attn_logit_softcapping", "final_logit_softcapping"} {
		b.refuseUnless(key, !b.setting(key).IsSet())
	}

	if key := "sliding_window_pattern"; !b.setting("layer_types").IsSet() { // They follow from that.
		b.failSetting(key, b.setting(key), "a positive whole number")
	}
	b.buildLlama(func(l llamaLayer) {
		slides, kind := l.slides(), gemma3Full
		if slides {
			kind = gemma3Sliding
		}
		a := l.withHeadNorms(l.attentionWith(slides, kind, l.projections()...))
		a.scale = float32(1 / math.Sqrt(l.number("query_pre_attn_scalar")))
		b.addSublayers(sublayer{l.rmsNorm("input_layernorm", l.width), a, l.rmsNorm("post_attention_layernorm", l.width)})
		b.addSublayers(sublayer{
			before: l.rmsNorm("pre_feedforward_layernorm", l.width),
			module: l.gatedMLP("mlp", l.inner, "hidden_activation"),
			after:  l.rmsNorm("post_feedforward_layernorm", l.width),
		})
	})
}

func describeGemma3(g *ggufBuilder) {
	g.describeSizes()
	g.needActivation("hidden_activation", tanhGELUs...)
	g.describeRotary(gemma3Full, false)
	local := g.ropeSettings(gemma3Sliding)
	if local.kind() != "default" {
		g.refuse("the sliding layers' rotary", local.own)
	}
	g.set("rope.freq_base_swa", local.theta())
	g.set("rope.local.freq_base", local.theta()) // Ollama's name for it

	// llama.cpp takes the scale of attention from no setting, and knows the 27B model by its layers.
	scalar := g.headDim
	if g.layers == 62 {
		scalar = g.width / g.heads
	}
	g.refuseUnless("query_pre_attn_scalar", g.number("query_pre_attn_scalar") == float64(scalar))

	const usualPeriod = 6
	attentions := modulesOf[selfAttention](g.network)
	isFull := func(a selfAttention) bool { return a.rotary == g.rotary(gemma3Full) }
	period := 1 + slices.IndexFunc(attentions, isFull)
	if period == 0 { // llama.cpp would crash on its first token.
		g.fail(diag.Errorf("unsupported-setting", fixNoGGUF, "by its layer_types every layer has a sliding_window, and llama.cpp needs a Gemma 3 to have one without"))
		return
	}
	for i, a := range attentions {
		g.refuseUnless("layer_types", isFull(a) == ((i+1)%period == 0))
	}
	if period > 1 {
		g.set("attention.sliding_window", attentions[0].window)
	}
	if period != usualPeriod {
		g.set("attention.sliding_window_pattern", period)
		g.Findings = append(g.Findings, diag.Warnf("not-for-ollama", "Run it with llama.cpp.",
			"Ollama takes every sixth layer of a Gemma 3 for one without a window, whatever the file says. This model has another order."))
	}

	norms := g.change(`norm\.weight$`, model.Changed, "the norms", "Each norm's weight gets 1 added, which transformers does as it runs.", plusOne)
	g.Checks = append(g.Checks, model.Check{Title: "Norms", Detail: human.Count(norms, "norm") + " found to be the source plus 1, rounded to float32."})
}

// plusOne is for a vector, which GGUF holds in float32.
func plusOne(p model.Param) model.Param {
	add := func(parts []*tensor.Tensor) *tensor.Tensor {
		return parts[0].Cast(tensor.F32).Map(tensor.F32, 1, func(context.Context) (tensor.MapFunc, error) {
			return func(dst, src []byte, _ int64) error {
				for i := 0; i < len(src); i += 4 {
					le.PutUint32(dst[i:], math.Float32bits(math.Float32frombits(le.Uint32(src[i:]))+1))
				}
				return nil
			}, nil
		})
	}
	return derive(p.Name, []model.Param{p}, add, func(ctx context.Context, stored *tensor.Tensor, parts []*tensor.Tensor) (bool, error) {
		right := true
		err := tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
			got, source := make([]float64, len(chunks[0])/4), make([]float64, len(chunks[0])/4)
			stored.DType().Decode(got, chunks[0])
			parts[0].DType().Decode(source, chunks[1])
			right = right && slices.EqualFunc(got, source, func(y, x float64) bool { return cmp.Compare(float32(y), float32(x+1)) == 0 })
			return nil
		}, stored, parts[0])
		return right && err == nil, err
	})
}
