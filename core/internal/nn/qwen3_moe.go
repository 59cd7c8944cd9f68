package nn

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// Qwen3 MoE is a Qwen3 whose MLPs are mixtures of experts.
var _ = register(&Family{
	Name: "Qwen3 MoE", ModelType: "qwen3_moe", prefix: "model.", buffers: rotaryBuffer, build: llamaWith(qwen3MoELayer),
	gguf: llamaCpp{
		architecture: "qwen3moe", biases: qkvBiases, ollamaTokenizer: "qwen2", describe: describeQwen3MoE,
		modules: llamaModulesWith(map[string]string{
			"mlp.gate": "ffn_gate_inp", "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
			"mlp.experts.gate_proj": "ffn_gate_exps", "mlp.experts.up_proj": "ffn_up_exps", "mlp.experts.down_proj": "ffn_down_exps",
		}),
	},
})

func qwen3MoELayer(l llamaLayer) (selfAttention, module) {
	a := l.withHeadNorms(l.attention(l.slides()))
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

// describeQwen3MoE gives llama.cpp one tensor for each projection of a layer, which holds all experts.
func describeQwen3MoE(g *ggufBuilder) {
	g.describeLlama(rope{}, false)
	g.refuseUnless("norm_topk_prob", g.is("norm_topk_prob"))
	g.refuseUnless("decoder_sparse_step", g.size("decoder_sparse_step") == 1)
	g.refuseUnless("mlp_only_layers", len(modulesOf[*mixture](g.network)) == g.layers)
	count, inner := g.size("num_experts"), int64(g.size("moe_intermediate_size"))
	g.set("expert_count", count)
	g.set("expert_used_count", g.size("num_experts_per_tok"))
	g.set("expert_feed_forward_length", int(inner))
	g.Traits.Experts = count

	var stacks []tensor.Named
	for layer := 0; layer < g.layers && g.err == nil; layer++ {
		name := func(projection string) string { return fmt.Sprintf("blk.%d.ffn_%s_exps.weight", layer, projection) }
		if fused, found := g.takeParam(name("gate_up")); found {
			g.add(name("gate"), fused.Then(expertRows{tensor.Rows{To: inner, Of: 2 * inner}}))
			g.add(name("up"), fused.Then(expertRows{tensor.Rows{From: inner, To: 2 * inner, Of: 2 * inner}}))
		}
		for _, projection := range []string{"gate", "up", "down"} {
			if _, stacked := g.places[name(projection)]; !stacked {
				experts := make([]model.Param, count)
				for i := range experts {
					experts[i], _ = g.takeParam(fmt.Sprint(name(projection), ".", i))
				}
				g.add(name(projection), stack(experts))
			}
			stacks = append(stacks, tensor.Named{Name: name(projection), Tensor: g.Params[g.places[name(projection)]].Value()})
		}
	}
	g.Changes = append(g.Changes, model.NewChange(model.Changed, "the experts", "A layer's experts are stacked, in one tensor for each projection.", stacks))
}

// stack joins matrices along a new first dimension. Joining checks itself.
func stack(parts []model.Param) model.Param {
	join := func(matrices []*tensor.Tensor) *tensor.Tensor {
		slabs := make([]*tensor.Tensor, len(matrices))
		for i, m := range matrices {
			slabs[i] = m.Reinterpret(m.DType(), slices.Concat(tensor.Shape{1}, m.Shape()))
		}
		return tensor.Concat(0, slabs...)
	}
	stacked := derive("", parts, join, func(ctx context.Context, stored *tensor.Tensor, matrices []*tensor.Tensor) (bool, error) {
		return stored.Equal(ctx, join(matrices))
	})
	if slices.ContainsFunc(parts, func(p model.Param) bool { return !p.IsCopy() }) {
		return stacked
	}
	return model.Param{Source: stacked.Value()}
}

// expertRows keeps the same rows of each matrix of a stack.
type expertRows struct{ rows tensor.Rows }

func unstacked(t *tensor.Tensor) *tensor.Tensor {
	return t.Reinterpret(t.DType(), tensor.Shape{t.Shape()[0] * t.Shape()[1], t.Shape()[2]})
}

func (e expertRows) Apply(source *tensor.Tensor) *tensor.Tensor {
	return e.rows.Apply(unstacked(source)).Reinterpret(source.DType(), tensor.Shape{source.Shape()[0], e.rows.To - e.rows.From, source.Shape()[2]})
}

func (e expertRows) Check(ctx context.Context, result, source *tensor.Tensor) (bool, error) {
	return e.rows.Check(ctx, unstacked(result), unstacked(source))
}
