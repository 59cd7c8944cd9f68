package browsertests

import (
	"bytes"
	"path/filepath"
	"testing"

	parser "github.com/gpustack/gguf-parser-go"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestGGUFHasTheSameBytesAsFromTheCommandLine(t *testing.T) {
	t.Parallel()
	model := filepath.Join(fixture.Root(t), "core/internal/export/testdata/wide")
	p := open(t)
	p.give("ready", model)
	p.waitText(id("to"), "GGUF (")
	p.look("gguf-offered")
	p.pick(id("to"), "gguf")
	p.waitText(id("quantize"), "q4_k_m: 4 bits (")
	p.pick(id("quantize"), "q4_k_m")
	p.waitText(id("plan"), "quantized to q4_k_m")
	p.look("gguf-plan")
	dir := p.write("convert")
	p.waitText(id("quantization"), "no exact copy")
	p.look("gguf-verified")
	if p.count(id("run-written")) > 0 {
		t.Error("the page offers to run a GGUF file")
	}

	c, err := checkpoint.Open(t.Context(), fixture.Files(t, model))
	p.must(err)
	native := t.TempDir()
	core.Write(t.Context(), core.PlanConvert(t.Context(), c, option.Options{To: option.ToGGUF, Quantize: "q4_k_m"}), source.Dir(native))
	for _, name := range []string{"model.gguf", "Modelfile"} {
		if !bytes.Equal(fixture.Read(t, filepath.Join(dir, name)), fixture.Read(t, filepath.Join(native, name))) {
			t.Errorf("%s differs", name)
		}
	}
	file, err := parser.ParseGGUFFile(filepath.Join(dir, "model.gguf"))
	p.must(err)
	for name, want := range map[string]parser.GGMLType{
		"token_embd.weight": parser.GGMLTypeQ6_K, "blk.0.attn_q.weight": parser.GGMLTypeQ4_K, "blk.0.attn_output.weight": parser.GGMLTypeQ5_0,
	} {
		if info, _ := file.TensorInfos.Get(name); info.Type != want {
			t.Errorf("%s is %s, want %s", name, info.Type, want)
		}
	}
}

func TestAnAdapterMergesIntoGGUF(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/chat-qwen3/model"), fixture.Path(t, "field/chat-qwen3/adapter"))
	p.show("merge")
	p.pick(id("to"), "gguf")
	p.waitText(id("plan"), "model.gguf")
	dir := p.write("merge")
	p.waitText(id("snippet"), "ollama create")
	file, err := parser.ParseGGUFFile(filepath.Join(dir, "model.gguf"))
	p.must(err)
	if architecture := file.Architecture().Architecture; architecture != "qwen3" || !bytes.Contains(fixture.Read(t, filepath.Join(dir, "Modelfile")), []byte("<|im_start|>")) {
		t.Errorf("it is a %s, or has no template", architecture)
	}
}
