package export

import (
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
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

// loaderOf returns the library that wrote the source, or that its config is for.
func loaderOf(m *model.Model) loader {
	base := m.Base()
	_, hasAdapterConfig := base.File(adapter.ConfigName)
	isAdapter := hasAdapterConfig && base.Main != nil && strings.HasPrefix(base.Main.Name, adapter.WeightsStem+".")
	switch {
	case isAdapter && len(m.Sources) == 1:
		return peft
	case m.Config.IsForDiffusers():
		return diffusers
	case m.Config.ModelType() != "":
		return transformers
	}
	return stateDict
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
func (f *folder) snippet() string {
	switch {
	case f.loader == stateDict || f.fit.Verdict == diag.DoesNotFit:
		return stateDictSnippet(f.options.MaxShardSize > 0)
	case f.loader != transformers:
		return f.loader.snippet
	case f.generates() && f.text != nil:
		return f.causalSnippet(f.fit.Class)
	}
	return transformersSnippet(f.Config)
}

// generates reports whether the class continues a text. Its name is then one that we know, and no text from a file.
func (f *folder) generates() bool {
	return f.fit.IsWhole() && (strings.HasSuffix(f.fit.Class, "ForCausalLM") || f.fit.Class == "GPT2LMHeadModel")
}

func stateDictSnippet(sharded bool) string {
	if sharded {
		return "from pathlib import Path\nfrom safetensors.torch import load_file\n\nstate_dict = {}\n" +
			"for shard in Path(\"OUTPUT\").glob(\"model*.safetensors\"):\n    state_dict |= load_file(shard)"
	}
	return "from safetensors.torch import load_file\n\nstate_dict = load_file(\"OUTPUT/model.safetensors\")"
}

func (f *folder) causalSnippet(class string) string {
	load := "model = " + class + `.from_pretrained("OUTPUT")`
	if f.text != nil && f.text.usable {
		return "from transformers import " + f.text.class + ", " + class + "\n\n" + load + "\n" + f.text.generatingLines()
	}
	return "from transformers import " + class + "\n\n" + load
}

// transformersSnippet returns the lines that load a model with this config. The class is
// picked from a fixed list or looked up by Python, so that a file's text never becomes code.
func transformersSnippet(config hf.Config) string {
	architecture := config.Class()
	class := "AutoModel"
	for _, task := range []string{"CausalLM", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "ImageClassification"} {
		if strings.HasSuffix(architecture, "For"+task) || task == "CausalLM" && strings.HasSuffix(architecture, "LMHeadModel") {
			class = "AutoModelFor" + task
		}
	}
	// AutoModel would leave out the head of a T5, a Whisper or a LLaVA.
	if class == "AutoModel" && architecture != "" && !config.Get("auto_map").IsSet() {
		return "import transformers\n\nconfig = transformers.AutoConfig.from_pretrained(" + outputFolder + "\")\n" +
			"model = getattr(transformers, config.architectures[0]).from_pretrained(" + outputFolder + `")`
	}
	return "from transformers import " + class + "\n\nmodel = " + class + ".from_pretrained(" + outputFolder + `")`
}
