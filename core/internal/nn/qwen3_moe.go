package nn

import (
	"cmp"
	"fmt"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// Qwen3 MoE is a Qwen3 whose MLPs are mixtures of experts.
var _ = register(&Family{
	Name: "Qwen3 MoE", ModelType: "qwen3_moe", prefix: "model.", buffers: rotaryBuffer,
	aliases: map[string]string{"num_experts": "num_local_experts"},
	defaults: qwen2Defaults.with(settings{
		"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4,
		"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1,
	}),
	build: func(b *builder) body { return newLlama(b, qwen3MoELayer) },
})

func qwen3MoELayer(l llamaLayer) (selfAttention, feedForward) {
	a := l.withHeadNorms(l.attention(l.is("use_sliding_window") && l.slides(true)))
	dense, _ := tree.Ints(l.setting("mlp_only_layers"))
	if slices.Contains(dense, int64(l.index)) || (l.index+1)%l.size("decoder_sparse_step") != 0 {
		return a, l.mlp()
	}

	count, inner := l.size("num_experts"), l.size("moe_intermediate_size")
	m := &mixture{router: l.linear(l.name+"mlp.gate", l.width, count), chosen: l.size("num_experts_per_tok"), normalizes: l.is("norm_topk_prob")}
	l.refuseUnless("num_experts_per_tok", m.chosen <= count)
	l.network.inner = max(l.network.inner, inner+l.width+count) // which covers the mixture's own grids

	// transformers saves each expert by itself, but a state dict of version 5 has them stacked.
	if fused := l.name + "mlp.experts.gate_up_proj"; l.has(fused) {
		gateUps, downs := l.stackedLinears(fused, count, l.width, 2*inner), l.stackedLinears(l.name+"mlp.experts.down_proj", count, inner, l.width)
		for i := range downs {
			m.experts = append(m.experts, gatedMLP{gateUps[i : i+1], downs[i], l.activation("hidden_act")})
		}
	}
	for len(m.experts) < count && l.err == nil {
		m.experts = append(m.experts, l.gatedMLP(fmt.Sprint("mlp.experts.", len(m.experts)), inner, "hidden_act"))
	}
	return a, m
}

// A mixture sends each token through the experts that its router rates highest, and adds up what they give.
type mixture struct {
	router     *linear
	experts    []gatedMLP
	chosen     int
	normalizes bool // the shares of the chosen add up to 1
}

// A share is how much of an expert's output a token gets.
type share struct {
	token  int
	weight float32
}

func (m *mixture) apply(p *pass, h kernel.Grid) {
	defer p.grids.release(p.grids.used)
	ratings, sum, gathered := p.grid(len(m.experts)), p.grid(h.Cols), p.grid(h.Cols)
	if p.linear(ratings, h, m.router); p.err != nil {
		return
	}
	clear(sum.Data[:sum.Rows*sum.Cols])
	for expert, shares := range m.route(ratings) {
		mlp := m.experts[expert]
		if len(shares) == 0 {
			tensor.AddProgress(p.ctx, bytesInUse(mlp.gateUp...)+bytesInUse(mlp.down))
			continue
		}
		for i, s := range shares {
			copy(gathered.Row(i), h.Row(s.token))
		}
		mlp.apply(p, gathered.Band(0, len(shares)))
		for i, s := range shares {
			scale(gathered.Row(i), s.weight)
			kernel.Add(sum.Row(s.token), sum.Row(s.token), gathered.Row(i))
		}
	}
	p.eachRow(h, func(i int) { copy(h.Row(i), sum.Row(i)) })
}

// route returns the tokens of each expert.
func (m *mixture) route(ratings kernel.Grid) [][]share {
	shares, order := make([][]share, len(m.experts)), make([]int, len(m.experts))
	for token := range ratings.Rows {
		row := ratings.Row(token)
		_, total := kernel.Exponentiate(row, 1)
		for i := range order {
			order[i] = i
		}
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(row[b], row[a]) })
		if m.normalizes {
			total = 0
			for _, expert := range order[:m.chosen] {
				total += row[expert]
			}
		}
		for _, expert := range order[:m.chosen] {
			shares[expert] = append(shares[expert], share{token, row[expert] / total})
		}
	}
	return shares
}
