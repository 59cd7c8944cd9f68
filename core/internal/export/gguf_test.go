package export

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	parser "github.com/gpustack/gguf-parser-go"

	"depickle/core/checkpoint"
	"depickle/core/internal/format/gguf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

var toGGUF = option.Options{To: option.ToGGUF}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// withJSON returns a file of that name, in which the keys of changes are replaced.
func withJSON(t *testing.T, path, changes string) source.File {
	t.Helper()
	var all map[string]any
	must(t, json.Unmarshal(fixture.Read(t, path), &all))
	must(t, json.Unmarshal([]byte("{"+changes+"}"), &all))
	data, err := json.Marshal(all)
	must(t, err)
	return source.Bytes(filepath.Base(path), data)
}

// tinyModel is one of testdata's, with a changed config. It has a tokenizer of letters, unless one of the files replaces that.
func tinyModel(t *testing.T, family, changes string, replacements ...source.File) *model.Model {
	t.Helper()
	files := map[string]source.File{}
	for _, file := range slices.Concat([]source.File{
		withJSON(t, "testdata/"+family+"/config.json", changes), withJSON(t, fixture.LetterTokenizer(t), ""),
		source.Bytes("model.safetensors", fixture.Read(t, "testdata/"+family+"/model.safetensors")),
	}, replacements) {
		files[strings.Replace(file.Name, "pytorch_model.bin", "model.safetensors", 1)] = file
	}
	c, err := checkpoint.Open(t.Context(), slices.Collect(maps.Values(files)))
	must(t, err)
	m, err := model.Resolve(t.Context(), c, toGGUF)
	must(t, err)
	return m
}

// A parsedGGUF is an output as gguf-parser-go reads it.
type parsedGGUF struct {
	*Result
	keys      map[string]any
	tensors   map[string]string // as converted.json spells them
	data      map[string][]byte
	modelfile string
	findings  string
}

func writeGGUF(t *testing.T, m *model.Model, o option.Options) parsedGGUF {
	t.Helper()
	plan, findings, err := For(m, o)
	must(t, err)
	dir := t.TempDir()
	result, err := plan.Write(t.Context(), source.Dir(dir))
	must(t, err)
	file, err := parser.ParseGGUFFile(filepath.Join(dir, ggufName))
	must(t, err)
	out := parsedGGUF{
		Result: result, keys: map[string]any{}, tensors: map[string]string{}, data: map[string][]byte{},
		modelfile: string(fixture.Read(t, filepath.Join(dir, modelfileName))),
	}
	for _, f := range findings {
		out.findings += f.Code + ": " + f.Message + "\n"
	}
	for _, kv := range file.Header.MetadataKV {
		if out.keys[kv.Key] = kv.Value; kv.ValueType == parser.GGUFMetadataValueTypeArray {
			out.keys[kv.Key] = kv.ValueArray().Array
		}
	}
	stored := fixture.Read(t, filepath.Join(dir, ggufName))[file.TensorDataStartOffset:]
	for _, info := range file.TensorInfos {
		out.data[info.Name] = stored[info.Offset:][:info.Bytes()]
		shape := strings.ReplaceAll(fmt.Sprint(info.Dimensions), " ", ", ")
		out.tensors[info.Name] = fmt.Sprintf("%s %s %.8x", shape, info.Type, sha256.Sum256(out.data[info.Name]))
	}
	return out
}

func floatsOf(data []byte) []float32 {
	values := make([]float32, len(data)/4)
	_, _ = binary.Decode(data, binary.LittleEndian, values)
	return values
}

func TestGGUFIsWhatLlamaCppsConverterWrites(t *testing.T) {
	models := map[string]*model.Model{
		"qwen3_moe/fused": tinyModel(t, "qwen3_moe", "", source.Bytes("pytorch_model.bin", fixture.Read(t, "testdata/qwen3_moe.pt"))),
	}
	for family := range strings.FieldsSeq("gpt2 llama mistral qwen2 qwen3 qwen3_moe gemma3_text phi3 smollm3") {
		models[family] = tinyModel(t, family, "")
	}
	for name, m := range models {
		t.Run(name, func(t *testing.T) {
			var want struct {
				Settings map[string]any
				Tensors  map[string]string
				Divisors []float32
			}
			must(t, json.Unmarshal(fixture.Read(t, "testdata/"+m.Config.ModelType()+"/converted.json"), &want))
			got := writeGGUF(t, m, toGGUF)
			for key, value := range want.Settings {
				if number, is := value.(float64); is && number != math.Trunc(number) {
					value = float32(number)
				}
				if fmt.Sprint(got.keys[key]) != fmt.Sprint(value) {
					t.Errorf("%s is %v, want %v", key, got.keys[key], value)
				}
			}
			if diff := cmp.Diff(want.Divisors, floatsOf(got.data["rope_freqs.weight"]), cmpopts.EquateApprox(1e-6, 0)); diff != "" {
				t.Errorf("rope_freqs (-llama.cpp +ours):\n%s", diff)
			}
			isDivisors := func(name, _ string) bool { return name == "rope_freqs.weight" }
			if diff := cmp.Diff(want.Tensors, got.tensors, cmpopts.IgnoreMapEntries(isDivisors)); diff != "" {
				t.Errorf("tensors (-llama.cpp +ours):\n%s", diff)
			}
			if !got.Usable || got.Quantization != nil {
				t.Errorf("the result is %q, with the quantization %v", got.Headline, got.Quantization)
			}
		})
	}
}

func TestGGUFRefusesByName(t *testing.T) {
	for _, c := range []struct{ family, changes, want string }{
		{"llama", `"hidden_act": "gelu"`, "hidden_act"},
		{"gpt2", `"activation_function": "relu"`, "activation_function"},
		{"gpt2", `"scale_attn_by_inverse_layer_idx": true`, "scale_attn_by_inverse_layer_idx"},
		{"mistral", `"sliding_window": 8`, "sliding_window"},
		{"qwen2", `"rope_parameters": {"beta_fast": 4, "rope_type": "yarn", "factor": 2}`, "beta_fast"},
		{"qwen3_moe", `"norm_topk_prob": false`, "norm_topk_prob"},
		{"gemma3_text", `"query_pre_attn_scalar": 9`, "query_pre_attn_scalar"},
		{"gemma3_text", `"layer_types": ["full_attention"` + strings.Repeat(`, "sliding_attention"`, 5) + `]`, "layer_types"},
		{"gemma3_text", `"layer_types": null, "sliding_window_pattern": 7`, "layer_types"},
		{"smollm3", `"no_rope_layers": [1, 0, 1, 0]`, "no_rope_layers"},
		{"llama", `"model_type": "granite", "architectures": ["GraniteForCausalLM"]`, "granite"},
	} {
		if _, _, err := For(tinyModel(t, c.family, c.changes), toGGUF); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s with %s: %v", c.family, c.changes, err)
		}
	}
	for changes, want := range map[string]string{
		`"normalizer": {"type": "Lowercase"}`:                                                   "Lowercase",
		`"pre_tokenizer": {"type": "Digits", "individual_digits": true}`:                        "pattern",
		`"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true}`:                      "add_prefix_space",
		`"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}`: "pattern",
		`"added_tokens": [{"id": 24, "content": "<more>"}]`:                                     "25 tokens",
	} {
		m := tinyModel(t, "llama", "", withJSON(t, fixture.LetterTokenizer(t), changes))
		if _, _, err := For(m, toGGUF); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("a tokenizer with %s: %v", changes, err)
		}
	}
}

func TestGGUFLeavesOutWhatTransformersDrops(t *testing.T) {
	m := tinyModel(t, "qwen3", "")
	whole := writeGGUF(t, m, toGGUF)
	m.Params = append(m.Params, model.Param{Name: "v_head.summary.weight", Source: counting(1, 16)})
	got := writeGGUF(t, m, toGGUF)
	if !maps.Equal(got.tensors, whole.tensors) || !strings.Contains(got.findings, "v_head") {
		t.Errorf("it has %v, and says:\n%s", got.tensors, got.findings)
	}
}

func TestGGUFRefusesDamagedFiles(t *testing.T) {
	for name, text := range map[string]string{
		"generation_config.json": `{"eos_token_id": [1,`, "chat_template.json": `{"chat_template": "{{`, "chat_template.jinja": "\xff\xff{{",
	} {
		m := tinyModel(t, "qwen3", "", source.Bytes(name, []byte(text)))
		if _, _, err := For(m, toGGUF); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestGGUFContextEndsWhereLlamaCppWouldDiffer(t *testing.T) {
	const longRoPE = `"original_max_position_embeddings": 300, "rope_parameters": {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]}`
	window := writeGGUF(t, tinyModel(t, "mistral", `"sliding_window": 300`), toGGUF)
	long := writeGGUF(t, tinyModel(t, "phi3", longRoPE), toGGUF)
	got := []any{
		window.keys["llama.context_length"], long.keys["phi3.context_length"], strings.Count(window.findings+long.findings, "shorter-context"),
		floatsOf(long.data["rope_factors_short.weight"]), floatsOf(long.data["rope_factors_long.weight"]),
	}
	if diff := cmp.Diff([]any{uint32(300), uint32(300), 2, []float32{1, 2}, []float32{3, 4}}, got); diff != "" {
		t.Error(diff)
	}
}

func TestGGUFTokenizer(t *testing.T) {
	const pieces = `"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
		"added_tokens": [{"id": 0, "content": "<unk>", "special": true}, {"id": 7, "content": "</s>", "special": true}, {"id": 8, "content": "▁new"}],
		"model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "merges": [["▁", "a"], ["a", "b"]],
			"vocab": {"<unk>": 0, "<0x0A>": 1, "▁": 2, "a": 3, "b": 4, "ab": 5, "▁a": 6}}`
	const bytes = `"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
		"model": {"type": "BPE", "merges": [["Ġ", "a"]], "vocab": {"Ġ": 0, "a": 1, "Ġa": 2}}`
	for name, c := range map[string]struct {
		changes string
		want    map[string]string // the start of each value
	}{
		"pieces": {pieces, map[string]string{
			"model": "llama", "tokens": "[<unk> <0x0A> ▁ a b ab ▁a </s>  new [PAD9] ", "token_type": "[2 6 1 1 1 1 1 3 4 5 ",
			"scores": "[-3 -3 -3 -3 -3 -2 -1 ", "add_space_prefix": "false", "add_bos_token": "false", "eos_token_id": "7", "eot_token_id": "7",
		}},
		"bytes, without an end": {bytes, map[string]string{"model": "gpt2", "pre": "gpt-2", "merges": "[Ġ a]", "eos_token_id": "3"}},
		"letters":               {"", map[string]string{"model": "rwkv", "eos_token_id": "<nil>"}},
	} {
		got := writeGGUF(t, tinyModel(t, "llama", "", withJSON(t, fixture.LetterTokenizer(t), c.changes)), toGGUF)
		for key, want := range c.want {
			if value := fmt.Sprint(got.keys["tokenizer.ggml."+key]); !strings.HasPrefix(value, want) {
				t.Errorf("%s: %s is %s, want %s", name, key, value, want)
			}
		}
	}
}

func TestQuantizedGGUFShowsItsError(t *testing.T) {
	got := writeGGUF(t, tinyModel(t, "gpt2", ""), option.Options{To: option.ToGGUF, Quantize: "q8_0"})
	for name, want := range map[string]string{"blk.0.ffn_down.weight": "Q8_0", "blk.0.ffn_up.weight": "F16", "position_embd.weight": "F32"} {
		if !strings.Contains(got.tensors[name], want) {
			t.Errorf("%s is %s, want %s", name, got.tensors[name], want)
		}
	}
	// Evenly spread errors of a step, which is about 2.3 standard deviations over 127, come to 0.005.
	if q := got.Quantization; q == nil || q.Error < 0.004 || q.Error > 0.006 {
		t.Errorf("the quantization is %+v", q)
	}
	if said := got.Headline + got.Sizes; !strings.Contains(said, "q8_0") || strings.Contains(said, "exact") {
		t.Errorf("it says %q", said)
	}
	if lines := got.Plan.SnippetFor("$a"); !strings.Contains(lines, `-m "\$a/model.gguf"`) {
		t.Errorf("a shell would expand the folder in %s", lines)
	}
}

func TestAlternativesHaveAboutTheirSizes(t *testing.T) {
	m := tinyModel(t, "wide", "")
	for _, o := range []option.Options{{}, toGGUF} {
		plan, _, err := For(m, o)
		if must(t, err); len(plan.Alternatives) != 6 {
			t.Fatalf("%+v offers %v", o, plan.Alternatives)
		}
		for _, a := range plan.Alternatives {
			chosen, _, err := For(m, option.Options{To: a.To, Quantize: a.Quantize})
			if must(t, err); math.Abs(float64(chosen.OutputBytes-a.Bytes)) > 3000 {
				t.Errorf("%+v comes to %d bytes", a, chosen.OutputBytes)
			}
		}
	}
}

func TestNoDamagedGGUFIsVerified(t *testing.T) {
	for family, quantize := range map[string]string{"gpt2": "q4_k_m", "gemma3_text": "", "qwen3_moe": "", "llama": ""} {
		plan, _, err := For(tinyModel(t, family, ""), option.Options{To: option.ToGGUF, Quantize: quantize})
		must(t, err)
		offsets := []int64{30}
		for i, it := range plan.items {
			if !strings.HasPrefix(it.param.Name, "blk.") || strings.HasPrefix(it.param.Name, "blk.1.") {
				offsets = append(offsets, plan.places.Offsets[i]+it.output.Size()-1)
			}
		}
		for _, offset := range offsets {
			flip := func(name string, output source.Output, p []byte, at int64) (int, error) {
				if name == ggufName && at <= offset && offset < at+int64(len(p)) {
					p = slices.Clone(p)
					p[offset-at] ^= 4
				}
				return output.WriteAt(p, at)
			}
			requireFailure(t.Context(), t, plan, faultySink{write: flip}, "verification-failed")
		}
	}
}

func TestAComputedWeightIsQuantizedFromFloat32(t *testing.T) {
	var asked []tensor.DType
	wrong := model.Param{Compute: func(dtype tensor.DType) (*tensor.Tensor, model.Verify) {
		asked = append(asked, dtype)
		return tensor.Zeros(dtype, tensor.Shape{2, 32}), func(context.Context, *tensor.Tensor) error { return model.ErrDiffers }
	}}
	it := newQuantizedItem(wrong, gguf.Q8_0)
	if err := it.verify(t.Context(), it.output); !errors.Is(err, model.ErrDiffers) || !slices.Equal(asked, []tensor.DType{tensor.F32}) {
		t.Errorf("it was computed as %v, and its own check gave %v", asked, err)
	}
}

func TestAHelpersPlanHasTensorsAndCannotBeWrittenAlone(t *testing.T) {
	for to := range formats {
		plan, _, err := For(tinyModel(t, "llama", ""), option.Options{To: to, ForHelper: true})
		if must(t, err); plan.Tensors == 0 || len(plan.Files) > 0 {
			t.Errorf("%q: a helper plans %d tensors and the files %v", to, plan.Tensors, plan.Files)
		}
		requireFailure(t.Context(), t, plan, faultySink{}, "")
	}
}

// transformers lists such a bias as unexpected and runs without it.
func TestAModelThatLosesWeightsToItsClassIsVerifiedInNoFormat(t *testing.T) {
	m := tinyModel(t, "qwen3", "")
	m.Params = append(m.Params, model.Param{Name: "model.layers.0.self_attn.o_proj.bias", Source: counting(16)})
	for to := range formats {
		plan, _, err := For(m, option.Options{To: to})
		if must(t, err); plan.IsRefused() {
			t.Errorf("%q is refused", to)
		}
		result, err := plan.Write(t.Context(), source.Dir(t.TempDir()))
		if must(t, err); result.Usable || !strings.HasSuffix(result.Headline, "without some of its weights") {
			t.Errorf("%q: usable is %v, under the headline %q", to, result.Usable, result.Headline)
		}
	}
}
