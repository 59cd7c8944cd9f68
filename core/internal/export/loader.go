package export

import (
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// A loader is the library that an output is for.
type loader struct {
	library     string
	fileName    string // empty for model.safetensors
	needs       string // a file that it reads beside the usual ones
	oneFileOnly bool
	snippet     string // empty if it depends on the output
}

var (
	stateDict    = loader{library: "PyTorch"}
	transformers = loader{library: "transformers"}
	diffusers    = loader{
		library: "diffusers", fileName: "diffusion_pytorch_model.safetensors",
		snippet: "from diffusers import AutoModel\n\nmodel = AutoModel.from_pretrained(\"OUTPUT\")",
	}
	peft = loader{
		library: "PEFT", fileName: adapter.WeightsName, needs: adapter.ConfigName, oneFileOnly: true,
		snippet: "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, \"OUTPUT\")",
	}
)

// loader returns the library that wrote the source, or that its config is for.
func (f *finishing) loader() loader {
	_, hasAdapterConfig := f.Source.File(adapter.ConfigName)
	isAdapter := hasAdapterConfig && f.Source.Main != nil && strings.HasPrefix(f.Source.Main.Name, adapter.WeightsStem+".")
	switch {
	case isAdapter && f.Adapter == nil:
		return peft
	case f.config.Get("_diffusers_version").Exists():
		return diffusers
	case f.config.Get("model_type").IsSet():
		return transformers
	}
	return stateDict
}

func (f *finishing) judge(l loader, config tree.Node, tensors []tensor.Named) *hf.FitResult {
	verdict := hf.OfAdapter()
	if l != peft {
		verdict = hf.CheckFit(config, tensors)
	}
	if len(f.Lost) > 0 && !verdict.IsWhole() { // A tied head can be lost without harm.
		return hf.CutShort(config, f.Lost)
	}
	return verdict
}

func (l loader) refuseUnlessTransformers() error {
	switch l {
	case transformers:
		return nil
	case stateDict:
		return diag.Errorf("unknown-layout", "Add the config.json that transformers saved with it, or export it as it is.",
			"no config.json says what model this is, and its names are in no layout that depickle converts")
	}
	return diag.Errorf("unknown-layout", "Export it as it is.",
		"this is for %s, and transformers does not load it as a model", l.library)
}

// snippet returns the lines that load the output. One that does not fit gets no from_pretrained,
// which would fill the gaps with random values and carry on.
func (f *finishing) snippet(l loader, verdict *hf.FitResult) string {
	known, isKnown := hf.FamilyOf(f.config)
	switch {
	case l == stateDict || verdict.Verdict == diag.DoesNotFit:
		return stateDictSnippet(f.Options.MaxShardSize > 0)
	case l != transformers:
		return l.snippet
	case verdict.IsWhole() && isKnown && verdict.Class == known.Family.Causal:
		return f.causalSnippet(known.Family.Causal)
	}
	return TransformersSnippet(f.config)
}

func stateDictSnippet(sharded bool) string {
	if sharded {
		return "from pathlib import Path\nfrom safetensors.torch import load_file\n\nstate_dict = {}\n" +
			"for shard in Path(\"OUTPUT\").glob(\"model*.safetensors\"):\n    state_dict |= load_file(shard)"
	}
	return "from safetensors.torch import load_file\n\nstate_dict = load_file(\"OUTPUT/model.safetensors\")"
}

func (f *finishing) causalSnippet(class string) string {
	load := "model = " + class + `.from_pretrained("OUTPUT")`
	if f.text != nil && f.text.usable {
		return "from transformers import AutoTokenizer, " + class + "\n\n" + load + "\n" + f.text.generatingLines()
	}
	return "from transformers import " + class + "\n\n" + load
}
