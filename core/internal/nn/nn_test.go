package nn

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

var closely = cmpopts.EquateApprox(0, 1e-4)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// describe returns a case's model, with the settings of a JSON object put into its config.
func describe(tb testing.TB, name, settings string) *model.Model {
	tb.Helper()
	c := must(checkpoint.Open(tb.Context(), fixture.Files(tb, fixture.Path(tb, name+"/model"))))
	m, err := model.Resolve(tb.Context(), c, option.Options{})
	if err != nil {
		tb.Fatal(err)
	}
	config := tree.Copy(m.Config.Node)
	for key, value := range parse("{" + settings + "}").Children() {
		config.Put(key.String(), value)
	}
	m.Config = hf.NewConfig(tree.Of(config))
	return m
}

func parse(text string) tree.Node {
	return must(tree.ReadJSON(source.Bytes("config.json", []byte(text))))
}

func loaded(tb testing.TB, m *model.Model) *Network {
	tb.Helper()
	n := must(new(Store).New(m))
	if err := n.store.Load(tb.Context()); err != nil {
		tb.Fatal(err)
	}
	return n
}

// fullPass returns the logits after each token, from one pass over them all.
func fullPass(tb testing.TB, n *Network, ids []int) kernel.Grid {
	tb.Helper()
	p, logits := &pass{Network: n, ctx: tb.Context(), cache: new(cache)}, kernel.NewGrid(len(ids), n.Vocabulary)
	p.cache.reserve(n.sizes, 1, len(ids))
	p.linear(logits, p.run(ids, appendPositions(nil, 0, len(ids)), 0), n.head)
	if p.err != nil {
		tb.Fatal(p.err)
	}
	return logits
}

// throughCache returns the logits after the prompt and after each further token but the last, as generating computes them.
func throughCache(tb testing.TB, n *Network, ids []int, prompt int) (all []float32) {
	tb.Helper()
	next := prompt - 1
	dictate := func(logits []float32) int {
		all, next = append(all, logits...), next+1
		return ids[next]
	}
	for _, err := range n.Generate(tb.Context(), ids[:prompt], len(ids)-prompt, dictate) {
		if err != nil {
			tb.Fatal(err)
		}
	}
	return all
}

func plainCases(t *testing.T) []fixture.Case {
	t.Helper()
	return slices.DeleteFunc(fixture.Glob(t, "forward/*"), func(c fixture.Case) bool { return len(c.Inputs) > 1 })
}

func TestLogitsAreThoseOfTransformers(t *testing.T) {
	for _, c := range plainCases(t) {
		reference := must(checkpoint.Open(t.Context(), fixture.Files(t, filepath.Join(c.Dir, "logits.safetensors"))))
		want := newMatrix("logits", reference.Tensors()[0].Tensor)
		if err := want.widen(t.Context()); err != nil {
			t.Fatal(err)
		}
		m := describe(t, c.Name, "")
		for how, n := range map[string]*Network{"streamed": must(new(Store).New(m)), "loaded": loaded(t, m)} {
			if diff := cmp.Diff(want.values, fullPass(t, n, c.Forward(t).IDs).Data, closely); diff != "" {
				t.Errorf("%s, %s (-want +got):\n%.600s", c.Name, how, diff)
			}
		}
	}
}

func TestCacheGivesWhatAFullPassGives(t *testing.T) {
	for _, c := range plainCases(t) {
		n, ids := loaded(t, describe(t, c.Name, "")), c.Forward(t).IDs
		full := fullPass(t, n, ids[:len(ids)-1])
		for _, prompt := range []int{1, 9, len(ids) - 2} {
			if diff := cmp.Diff(full.Band(prompt-1, 0).Data, throughCache(t, n, ids, prompt), closely); diff != "" {
				t.Errorf("%s, after a prompt of %d (-full +cached):\n%.600s", c.Name, prompt, diff)
			}
		}
	}
}

func TestFullContextGoesOnFromItsLaterHalf(t *testing.T) {
	n, ids := loaded(t, describe(t, "forward/gpt2", "")), fixture.Load(t, "forward/long").Forward(t).IDs[:40]
	want := slices.Concat(fullPass(t, n, ids[:32]).Data, fullPass(t, n, ids[17:39]).Band(15, 0).Data)
	if diff := cmp.Diff(want, throughCache(t, n, ids, 1), closely); diff != "" {
		t.Errorf("(-want +got):\n%.600s", diff)
	}
}

func TestWrongSettingsRaiseTheLoss(t *testing.T) {
	ids := fixture.Load(t, "forward/trained-llama").Forward(t).IDs
	loss := func(m *model.Model) (loss float64) {
		for _, logprob := range must(must(new(Store).New(m)).ScoreWith(t.Context(), nil, 32, Text{IDs: ids})) {
			loss -= float64(logprob) / float64(len(ids)-1)
		}
		return loss
	}
	otherPairs := describe(t, "forward/trained-llama", "")
	for i, weight := range otherPairs.Params {
		if strings.Contains(weight.Name, "q_proj") || strings.Contains(weight.Name, "k_proj") {
			otherPairs.Params[i].Transform = tensor.Unpair{Rows: 8}
		}
	}
	for _, c := range []struct {
		fault, name string
		wrong       *model.Model
	}{
		{"head count", "forward/trained-gpt2", describe(t, "forward/trained-gpt2", `"n_head": 6`)},
		{"head count", "forward/trained-llama",
			describe(t, "forward/trained-llama", `"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4`)},
		{"rotary base", "forward/trained-llama", describe(t, "forward/trained-llama", `"rope_parameters": {"rope_theta": 500000}`)},
		{"rotary layout", "forward/trained-llama", otherPairs},
	} {
		right, wrong := loss(describe(t, c.name, "")), loss(c.wrong)
		if right > 0.5 || wrong < 2*right {
			t.Errorf("%s has a loss of %.2f, and with a wrong %s of %.2f", c.name, right, c.fault, wrong)
		}
	}
}

func TestRefusalsNameTheSetting(t *testing.T) {
	for _, c := range [][3]string{
		{"gpt2", `"activation_function": "mish"`, "activation_function"},
		{"gpt2", `"add_cross_attention": true`, "add_cross_attention"},
		{"gpt2", `"n_head": 3`, "n_head"},
		{"gpt2", `"n_head": 0`, "n_head"},
		{"gpt2", `"is_causal": false`, "is_causal"},
		{"bf16", `"hidden_act": null`, "hidden_act"},
		{"bf16", `"quantization_config": {"quant_method": "fp8"}`, "quantization_config"},
		{"bf16", `"rope_parameters": {"rope_type": "longrope"}`, "longrope"},
		{"bf16", `"rope_scaling": {"type": "mrope"}`, "mrope"},
		{"bf16", `"rope_parameters": {"rope_type": "linear"}`, "factor"},
		{"bf16", `"rope_parameters": {"full_attention": {}}`, "rope_parameters"},
		{"bf16", `"partial_rotary_factor": 0.5`, "partial_rotary_factor"},
		{"bf16", `"layer_types": ["full_attention", "linear_attention"]`, "layer_types"},
		{"bf16", `"layer_types": ["full_attention", "sliding_attention"]`, "layer_types"},
		{"bf16", `"rms_norm_eps": "small"`, "rms_norm_eps"},
		{"bf16", `"num_key_value_heads": 3`, "num_key_value_heads"},
		{"bf16", `"head_dim": 1000000000`, "q_proj"},
		{"bf16", `"num_hidden_layers": 1`, "layers.1."},
		{"gemma3", `"final_logit_softcapping": 30`, "final_logit_softcapping"},
		{"gemma3", `"use_bidirectional_attention": true`, "use_bidirectional_attention"},
		{"smollm3", `"no_rope_layers": [1]`, "no_rope_layers"},
		{"qwen3-moe", `"num_experts_per_tok": 6`, "num_experts_per_tok"},
		{"qwen3-moe", `"num_local_experts": 1000000000`, "mlp.gate"},
		{"older-config", `"num_hidden_layers": 1000000000`, "layers.2."},
	} {
		_, err := new(Store).New(describe(t, "forward/"+c[0], c[1]))
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: got %v, want an error about %s", c[1], err, c[2])
		}
	}
}

func TestHeadThatOnlyStartsLikeTheEmbeddingIsLoadedApart(t *testing.T) {
	for _, differs := range []bool{false, true} {
		m := describe(t, "forward/llama-biased-tied", "")
		embedding := m.Params[0].Source
		data := must(embedding.Head(t.Context(), embedding.Size()))
		if differs {
			data[len(data)-1] ^= 0x80
		}
		m.Params = append(m.Params, model.Param{Name: hf.Head, Source: tensor.FromBytes(embedding.DType(), embedding.Shape(), data)})
		m.Tie = &model.Tie{}
		n, ids := loaded(t, m), []int{1, 2, 3}
		if shared := &n.head.weight.held.Data[0] == &n.embeddings[0].held.Data[0]; shared == differs {
			t.Errorf("the head differs: %v, and shares the embedding's memory: %v", differs, shared)
		}
		if !slices.Equal(fullPass(t, n, ids).Data, fullPass(t, must(new(Store).New(m)), ids).Data) {
			t.Errorf("the head differs: %v, and loading changes the logits", differs)
		}
	}
}

// made returns a tied GPT-2 or Llama whose weights are made as they are read, and the count of those bytes.
func made(text string, dtype tensor.DType) (*model.Model, *atomic.Int64) {
	config := parse(strings.Replace(text, "{", `{"tie_word_embeddings": true, `, 1))
	m, read := &model.Model{Config: hf.NewConfig(config)}, new(atomic.Int64)
	values := make([]float32, 1009)
	for i := range values {
		values[i] = float32(math.Sin(float64(i*i))) / 8
	}
	pattern := make([]byte, dtype.Bytes(int64(len(values))))
	kernel.Narrow(pattern, values, tensor.Formats[dtype])
	add := func(module string, shape ...int64) {
		p := model.Param{Name: module + ".weight", Source: tensor.New(dtype, shape, func(context.Context) (io.ReadCloser, error) {
			return io.NopCloser(&cycle{pattern: pattern, read: read}), nil
		})}
		if strings.Contains(module, ".c_") { // as nanoGPT stores it
			p.Transform = tensor.Transpose{}
		}
		m.Params = append(m.Params, p)
	}
	size := func(key string) int64 {
		n, _ := FamilyOf(config).Setting(config, key).Int()
		return n
	}
	if FamilyOf(config).ModelType == "gpt2" {
		addGPT2(add, size)
	} else {
		addLlama(add, size)
	}
	return m, read
}

func addGPT2(add func(string, ...int64), size func(string) int64) {
	width := size("n_embd")
	add("wte", size("vocab_size"), width)
	add("wpe", size("n_positions"), width)
	for i := range size("n_layer") {
		for module, shape := range map[string][]int64{
			"ln_1": {width}, "attn.c_attn": {3 * width, width}, "attn.c_proj": {width, width},
			"ln_2": {width}, "mlp.c_fc": {4 * width, width}, "mlp.c_proj": {width, 4 * width},
		} {
			add(fmt.Sprint("h.", i, ".", module), shape...)
		}
	}
	add("ln_f", width)
}

func addLlama(add func(string, ...int64), size func(string) int64) {
	width, inner, heads := size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
	keys := width / heads * size("num_key_value_heads")
	add("embed_tokens", size("vocab_size"), width)
	add("norm", width)
	for i := range size("num_hidden_layers") {
		for module, shape := range map[string][]int64{
			"input_layernorm": {width}, "post_attention_layernorm": {width}, "mlp.gate_proj": {inner, width}, "mlp.up_proj": {inner, width},
			"self_attn.q_proj": {width, width}, "self_attn.k_proj": {keys, width}, "self_attn.v_proj": {keys, width}, "self_attn.o_proj": {width, width},
		} {
			add(fmt.Sprint("layers.", i, ".", module), shape...)
		}
		add(fmt.Sprint("layers.", i, ".mlp.down_proj"), width, inner)
	}
}

type cycle struct {
	pattern []byte
	at      int
	read    *atomic.Int64
}

func (c *cycle) Read(p []byte) (int, error) {
	n := copy(p, c.pattern[c.at:])
	c.at = (c.at + n) % len(c.pattern)
	c.read.Add(int64(n))
	return n, nil
}

const manyBlocks = `{"model_type": "llama", "vocab_size": 5003, "hidden_size": 128, "intermediate_size": 700,
	"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}`

func TestScoringByBlocksGivesTheSoftmaxOfAllLogits(t *testing.T) {
	m, read := made(manyBlocks, tensor.BF16)
	ids := []int{0, 5002, 1024, 1023, 77, 4096, 2500, 9, 3000, 1, 5000}
	streamed := must(new(Store).New(m))
	got := must(streamed.ScoreWith(t.Context(), nil, 16, Text{IDs: ids}))
	if work := streamed.ScoringWork(16, Text{IDs: ids}); read.Load() < work || read.Load() > work+work/100 {
		t.Errorf("read %d bytes for work of %d", read.Load(), work)
	}
	logits := throughCache(t, loaded(t, m), ids, 1)
	var want []float32
	for row := range slices.Chunk(logits, streamed.Vocabulary) {
		var sum float64
		for _, logit := range row {
			sum += math.Exp(float64(logit))
		}
		want = append(want, row[ids[len(want)+1]]-float32(math.Log(sum)))
	}
	if diff := cmp.Diff(want, got, closely); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestASliceOfAComputedStackIsThatOfTheStoredOne(t *testing.T) {
	m := describe(t, "forward/qwen3-moe-stacked", "")
	ids := fixture.Load(t, "forward/qwen3-moe-stacked").Forward(t)
	for i, p := range m.Params {
		m.Params[i].Source = tensor.New(p.Source.DType(), p.Source.Shape(), p.Source.Open)
	}
	if diff := cmp.Diff(ids.Logprobs, must(must(new(Store).New(m)).ScoreWith(t.Context(), nil, 32, Text{IDs: ids.IDs})), closely); diff != "" {
		t.Errorf("(-want +got):\n%.600s", diff)
	}
}

func TestErrorInReadingNamesTheTensor(t *testing.T) {
	m, _ := made(manyBlocks, tensor.F32)
	weight := &m.Params[len(m.Params)-1]
	weight.Source = tensor.New(tensor.F32, weight.Source.Shape(), func(context.Context) (io.ReadCloser, error) {
		return io.NopCloser(strings.NewReader(strings.Repeat("\x00", 200_000))), nil
	})
	n := must(new(Store).New(m))
	_, scoring := n.ScoreWith(t.Context(), nil, 16, Text{IDs: []int{1, 2, 3}})
	for _, err := range []error{scoring, n.store.Load(t.Context())} {
		if !errors.Is(err, io.ErrUnexpectedEOF) || !strings.Contains(err.Error(), weight.Name) {
			t.Errorf("got %v, want an error about %s", err, weight.Name)
		}
	}
}

func TestDefaultWindowKeepsAnyModelUnderItsMemory(t *testing.T) {
	for config, want := range map[string]int{
		`"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32`:    1024,
		`"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128`: 256, // Llama 3.1 405B
	} {
		m, _ := made(`{"model_type": "llama", "num_key_value_heads": 8, `+config+`}`, tensor.BF16)
		if n := must(new(Store).New(m)); n.Window() != want || n.ActivationBytes(want) > mostActivationBytes {
			t.Errorf("%s: a window of %d takes %d bytes", config, n.Window(), n.ActivationBytes(n.Window()))
		}
	}
}

func TestWindowsScoreEachTokenOnceAfterHalfAWindow(t *testing.T) {
	for n := 2; n < 40; n++ {
		for window := 1; window < 12; window++ {
			done := 0
			for _, s := range spans(n, window) {
				if s.fresh != done || s.end <= done || s.end-s.start > window || s.fresh-s.start < min(done, window/2) {
					t.Fatalf("%d tokens in windows of %d: %+v after %d", n, window, s, done)
				}
				done = s.end
			}
			if done != n-1 {
				t.Fatalf("%d tokens in windows of %d: %d are scored", n, window, done)
			}
		}
	}
}

func TestSamplerDrawsByTheSoftmax(t *testing.T) {
	const draws = 20_000
	logits := []float32{0, float32(math.Log(4)), -30, float32(math.Log(9)), float32(math.Log(2))}
	for _, c := range []struct {
		Sampling
		want []float64
	}{
		{Sampling{Temperature: 1}, []float64{1.0 / 16, 4.0 / 16, 0, 9.0 / 16, 2.0 / 16}},
		{Sampling{Temperature: 2, TopK: 2}, []float64{0, 0.4, 0, 0.6, 0}},
		{Sampling{Temperature: 1, TopK: 3}, []float64{0, 4.0 / 15, 0, 9.0 / 15, 2.0 / 15}},
		{Sampling{Temperature: 1, TopP: 0.8}, []float64{0, 4.0 / 13, 0, 9.0 / 13, 0}},
		{Sampling{Temperature: 1, TopP: 0.82}, []float64{0, 4.0 / 15, 0, 9.0 / 15, 2.0 / 15}},
		{Sampling{Temperature: 1, TopP: 0.68, TopK: 2}, []float64{0, 0, 0, 1, 0}},
		{Sampling{Temperature: 0}, []float64{0, 0, 0, 1, 0}},
		{Sampling{Temperature: 1e-300, TopK: 99}, []float64{0, 0, 0, 1, 0}},
	} {
		sample, got := c.Sampler(nil), make([]float64, len(logits))
		for range draws {
			got[sample(slices.Clone(logits))] += 1.0 / draws
		}
		if !cmp.Equal(c.want, got, cmpopts.EquateApprox(0, 0.01)) {
			t.Errorf("%+v: got %.3f, want %.3f", c.Sampling, got, c.want)
		}
	}
}

func TestPackedTextsScoreAsEachAlone(t *testing.T) {
	for _, c := range plainCases(t) {
		n, expected := must(new(Store).New(describe(t, c.Name, ""))), c.Forward(t)
		var texts []Text
		var want []float32
		for _, length := range []int{5, 12, 9, 20} {
			text := Text{IDs: expected.IDs[:length], Scored: make([]bool, length)}
			for i := 2; i < length; i += 3 {
				text.Scored[i], want = true, append(want, expected.Logprobs[i-1])
			}
			texts = append(texts, text)
		}
		if diff := cmp.Diff(want, must(n.ScoreWith(t.Context(), nil, 24, texts...)), closely); diff != "" || Passes(24, texts...) != 2 {
			t.Errorf("%s, in %d passes (-want +got):\n%.600s", c.Name, Passes(24, texts...), diff)
		}
	}
}

func TestALaterTurnGoesOnFromTheCache(t *testing.T) {
	n, ids := loaded(t, describe(t, "forward/long", "")), fixture.Load(t, "forward/long").Forward(t).IDs[:200]
	throughCache(t, n, append(slices.Clone(ids[:30]), ids[30]^1, 0, 0), 20)
	if got := n.Cached(ids[:150]); got != 30 {
		t.Fatalf("the cache shares %d tokens with the next prompt, want 30", got)
	}
	if diff := cmp.Diff(fullPass(t, n, ids[:199]).Band(149, 0).Data, throughCache(t, n, ids, 150), closely); diff != "" {
		t.Errorf("(-full +cached):\n%.600s", diff)
	}
}

// BenchmarkGPT2 runs a model in the shape of GPT-2 124M, with its weights loaded.
func BenchmarkGPT2(b *testing.B) {
	for _, dtype := range []tensor.DType{tensor.F32, tensor.F16, tensor.BF16} {
		m, _ := made(`{"model_type": "gpt2"}`, dtype)
		n := loaded(b, m)
		measure := func(name string, tokens int, do func(ids []int)) {
			b.Run(fmt.Sprint(name, "/", dtype), func(b *testing.B) {
				for b.Loop() {
					do(make([]int, tokens))
				}
				b.ReportMetric(float64(b.N*tokens)/b.Elapsed().Seconds(), "tokens/s")
			})
		}
		measure("generate", 64, func(ids []int) { throughCache(b, n, append(ids, 0), 1) })
		measure("score", 512, func(ids []int) { must(n.ScoreWith(b.Context(), nil, n.Window(), Text{IDs: ids})) })
	}
}
