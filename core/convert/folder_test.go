package convert_test

import (
	"slices"
	"strings"
	"testing"

	"depickle/core/convert"
	"depickle/core/internal/export"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// folder returns the files of a model, from names and their contents in turn.
func folder(namesAndContents ...string) (files []source.File) {
	for pair := range slices.Chunk(namesAndContents, 2) {
		files = append(files, source.Bytes("hub/"+pair[0], []byte(pair[1])))
	}
	return files
}

// stateDict returns a checkpoint with one float32 under each name.
func stateDict(t *testing.T, names ...string) string {
	t.Helper()
	opcodes := "}"
	for _, name := range names {
		opcodes += fixture.Text(name) + fixture.Vector("0", 1) + "s"
	}
	return string(fixture.TorchZip(t, opcodes, map[string][]byte{"0": make([]byte, 4)}))
}

func fileNames(p *export.Plan) string {
	var names []string
	for _, file := range p.Files {
		names = append(names, file.Name)
	}
	return strings.Join(names, " ")
}

// warnings leaves out that of the missing tokenizer, which most small models get.
func warnings(findings []diag.Diagnostic) string {
	var codes []string
	for _, f := range findings {
		if f.Severity == diag.Warning && f.Code != "no-tokenizer" {
			codes = append(codes, f.Code)
		}
	}
	return strings.Join(codes, " ")
}

func castTo(dtype tensor.DType) convert.Options {
	return convert.Options{DType: string(dtype)}
}

func TestAFolderKeepsWhatItIsLoadedWith(t *testing.T) {
	const bin, ownCode = "pytorch_model.bin", `{"auto_map": {"AutoModel": "modeling.Net"}}`
	weights := stateDict(t, "a.weight", "b.weight")
	for name, test := range map[string]struct {
		files           []source.File
		want, warns     string
		shardSize       int64
		leftBehind, run string
	}{
		"own code": {
			files: folder(bin, weights, "config.json", ownCode, "modeling.py", "import os\nfrom .layers import Block", "upload.py", "TOKEN = 1",
				"layers.py", "def f():\r\n    from . import (\r\n  modeling as m,\r\n  ops)", "ops.py", "# import upload"),
			want: "model.safetensors config.json layers.py modeling.py ops.py", warns: "custom-code", leftBehind: "upload.py.",
		},
		"a tokenizer's own code": {
			files: folder(bin, weights, "tokenizer_config.json", ownCode, "modeling.py", "class Net: ..."),
			want:  "model.safetensors modeling.py tokenizer_config.json", warns: "custom-code",
		},
		"code that is missing": {files: folder(bin, weights, "config.json", ownCode), want: "model.safetensors config.json", warns: "missing-code"},
		"code that nothing loads": {
			files: folder(bin, weights, "train.py", "import os", "README.md", "# Net", ".gitattributes", "*.bin"),
			want:  "model.safetensors", leftBehind: "README.md, train.py.",
		},
		"DeBERTa, Marian, BERTweet and Whisper": {
			files: folder(bin, weights, "spm.model", "\n\x0e", "source.spm", "\n\x0e", "bpe.codes", "t h", "normalizer.json", "{}"),
			want:  "model.safetensors bpe.codes normalizer.json source.spm spm.model",
		},
		"a vocabulary that was not downloaded": {files: folder(bin, weights, "spm.model", "version https://git-lfs.github.com/spec/v1"), want: "model.safetensors"},
		"sentence-transformers":                {files: folder(bin, weights, "modules.json", "[]"), want: "model.safetensors", warns: "sentence-modules", leftBehind: "modules.json."},
		"diffusers": {
			files: folder("diffusion_pytorch_model.bin", weights, "config.json", `{"_class_name": "AutoencoderKL", "_diffusers_version": "0.30.0"}`),
			want:  "diffusion_pytorch_model.safetensors config.json", run: "from diffusers",
		},
		"an adapter is never sharded": {
			files: folder("adapter_model.bin", weights, "adapter_config.json", "{}"), shardSize: 4,
			want: "adapter_model.safetensors adapter_config.json", run: "PeftModel",
		},
		"a head that AutoModel leaves out": {
			files: folder(bin, weights, "config.json", `{"model_type": "unheard-of", "architectures": ["NewForConditionalGeneration"]}`),
			want:  "model.safetensors config.json", run: "config.architectures[0]",
		},
	} {
		p, findings, err := plan(t, convert.Options{MaxShardSize: test.shardSize}, test.files...)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		_, left, _ := strings.Cut(p.Changes[len(p.Changes)-1].Text, "Not carried over: ")
		if fileNames(p) != test.want || warnings(findings) != test.warns || left != test.leftBehind || !strings.Contains(p.Snippet, test.run) {
			t.Errorf("%s: writes %s, warns of %q, leaves %q behind, and loads with %q", name, fileNames(p), warnings(findings), left, p.Snippet)
		}
	}
}

func TestSelectingLessThanTheModelIsSaid(t *testing.T) {
	config := source.Bytes("config.json", []byte(`{"model_type": "unheard-of"}`))
	for _, test := range []struct {
		files      []source.File
		path, want string
	}{
		{append(folder("model.pt", stateDict(t, "bert.weight", "cls.weight")), config), "bert", "config-not-checked"},
		{append(inputs(t, "edges/ema"), config), "ema.shadow", ""},
		{inputs(t, "edges/gpt2-untied"), "model.transformer", "head-left-out"},
		{inputs(t, "gpt2/build-nanogpt"), "model.transformer", ""},
	} {
		if _, findings, err := plan(t, convert.Options{Select: test.path}, test.files...); err != nil || warnings(findings) != test.want {
			t.Errorf("%s of %s warns of %q, %v", test.path, test.files[0].Name, warnings(findings), err)
		}
	}
}

func TestConfigFollowsTheOutput(t *testing.T) {
	for _, test := range []struct {
		dtype       tensor.DType
		given, want string
	}{
		{tensor.F16, `{"d_model": 8}`, `{"d_model":8}`},
		{tensor.F16, `{"model_type": "t5"}`, `{"model_type":"t5","dtype":"float16"}`},
		{
			tensor.F16, `{"thinker": {"model_type": "a", "text_config": {"dtype": "float32"}}, "train": {"dtype": "float32"}}`,
			`{"thinker":{"model_type":"a","text_config":{"dtype":"float16"}},"train":{"dtype":"float32"}}`,
		},
		{"", `{"model_type": "t5", "transformers_weights": "own.safetensors"}`, `{"model_type":"t5"}`},
	} {
		p, _, err := plan(t, castTo(test.dtype), folder("model.pt", stateDict(t, "a.weight"), "config.json", test.given)...)
		if err != nil {
			t.Fatal(err)
		}
		if got := strings.Join(strings.Fields(p.Config), ""); got != test.want {
			t.Errorf("%s becomes %s", test.given, got)
		}
	}
}

func TestAQuantizedModelIsCopiedButNotCast(t *testing.T) {
	for _, files := range [][]source.File{
		folder("model.pt", stateDict(t, "a.weight_scale_inv"), "config.json", `{"quantization_config": {"quant_method": "fp8"}}`),
		folder("model.pt", stateDict(t, "a.weight", "a.weight.quant_state.bitsandbytes__nf4")),
	} {
		mustPlan(t, files...)
		if _, _, err := plan(t, castTo(tensor.BF16), files...); diag.CodeOf(err) != "quantized-cast" {
			t.Errorf("got %v", err)
		}
	}
}

func TestRoundingWhatIsKeptInFloat32IsSaid(t *testing.T) {
	float32Named := func(name string) []source.File { return folder("model.pt", stateDict(t, name)) }
	const t5 = "block.0.DenseReluDense.wo.weight"
	for i, test := range []struct {
		files []source.File
		dtype tensor.DType
		want  string
	}{
		{float32Named("mlp.gate.e_score_correction_bias"), tensor.BF16, "lost-precision"},
		{float32Named(t5), tensor.F16, "lost-precision"},
		{float32Named(t5), tensor.BF16, ""},
		{inputs(t, "trainers/float32-norms"), tensor.BF16, "lost-precision"},
		{inputs(t, "trainers/float32-norms"), tensor.F32, ""},
	} {
		if _, findings, err := plan(t, castTo(test.dtype), test.files...); err != nil || warnings(findings) != test.want {
			t.Errorf("case %d warns of %q, %v", i, warnings(findings), err)
		}
	}
}
