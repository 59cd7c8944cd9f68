package export

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A folder is a model on its way to safetensors files and all that their loader needs beside them.
type folder struct {
	*model.Model
	safetensorsFiles
	options option.Options
	loader  loader
	fit     *hf.FitResult
	extras  []source.File
	text    textPlan
}

// planTransformers is the format that refuses whatever is known not to load there.
func planTransformers(p *Plan, m *model.Model, o option.Options) (func() error, error) {
	if !m.Config.HasOwnCode() && m.Unresolved != nil {
		return nil, m.Unresolved
	}
	if err := cmp.Or(m.Fit().Refusal(), loaderOf(m).refuseUnlessTransformers()); err != nil {
		return nil, err
	}
	return planFolder(p, m, o)
}

// planFolder is the default format: safetensors, for the library that the model is of.
func planFolder(p *Plan, m *model.Model, o option.Options) (func() error, error) {
	f := &folder{Model: m, safetensorsFiles: safetensorsFiles{plan: p}, options: o, loader: loaderOf(m)}
	f.fit = f.judge(m.Config, m.Tensors())
	f.Note(f.fit.Findings()...)
	f.settleRepeats()
	p.Title, p.Fit, p.checks = f.title(), &f.fit.Fit, append(p.checks, f.checkFit)
	return f.addFiles, f.addTensors(f.Params, f.Metadata, tensor.DType(o.DType))
}

func (f *folder) addFiles() error {
	for _, step := range []func() error{f.planText, f.carry, f.respellTokenizer, f.addConfig} {
		if err := step(); err != nil {
			return err
		}
	}
	if f.loader.oneFileOnly && f.options.MaxShardSize > 0 {
		f.options.MaxShardSize = 0
		f.NoteUnused("The shard size is not used, because PEFT reads an adapter from one file only.")
	}
	f.plan.Snippet = f.snippet()
	err := f.layOut(f.loader.fileName, f.options.MaxShardSize, f.extras)
	if at := slices.IndexFunc(f.plan.starts, named(hf.ConfigName)); err == nil && at >= 0 {
		text := make([]byte, f.plan.starts[at].Size)
		err = f.plan.starts[at].Fill(text, 0)
		f.plan.Config = string(text)
	}
	return err
}

func named(name string) func(source.File) bool {
	return func(file source.File) bool { return path.Base(file.Name) == name }
}

func (f *folder) title() string {
	dtype := tensor.DType(f.options.DType)
	isCast := func(t tensor.Named) bool { return t.DType().IsFloat() && t.DType() != dtype }
	switch {
	case f.Title != "":
		return f.Title
	case dtype != "" && slices.ContainsFunc(f.Tensors(), isCast):
		return "A safetensors file of the weights, cast to " + dtype.Torch()
	}
	return "A safetensors file of the weights, unchanged"
}

func (f *folder) judge(config hf.Config, tensors []tensor.Named) *hf.FitResult {
	if f.loader == peft {
		return hf.OfAdapter()
	}
	return f.FitOf(config, tensors)
}

// settleRepeats leaves out the tied head of a converted model, as transformers would. Any other keeps all its names.
func (f *folder) settleRepeats() {
	at := slices.IndexFunc(f.Params, func(p model.Param) bool { return f.Tie != nil && p.Name == f.Tie.Head })
	if !f.Converted || at < 0 {
		var repeats []tensor.Named
		tensors := f.Tensors()
		for i, original := range tensor.Originals(tensors) {
			if original != i {
				repeats = append(repeats, tensors[i])
			}
		}
		f.Change(model.Added, "copies of tied tensors", "Tied tensors are each written in full, because safetensors cannot share bytes.", repeats)
		return
	}
	how := "was compared byte for byte with"
	left := model.NewChange(model.LeftOut, "the tied head",
		"The head looks like a copy of the embedding, so it is written once. The conversion confirms that byte for byte.", f.Tensors()[at:at+1])
	if !f.HasSeparateHead() {
		how, left.Text, left.Bytes = "is the same storage as", "The head is the embedding's own storage, so it is written once.", 0
	}
	f.Params, f.Changes = slices.Delete(f.Params, at, at+1), append(f.Changes, left)
	// Had the head differed, Write would have taken the untied model's plan.
	held := model.Check{Title: "The tie holds", Detail: f.Tie.Head + ", which was left out, " + how + " " + f.Tie.Embedding + "."}
	f.plan.checks = append(f.plan.checks, alreadyProved(held))
}

// addConfig writes config.json. One that needs no change keeps its bytes.
func (f *folder) addConfig() (err error) {
	if !f.Config.Exists() {
		return nil
	}
	if !f.options.Plain && f.loader == transformers && f.Config.ForVersion4() != f.Config {
		f.Config = f.Config.ForVersion4()
		f.Describe(model.Renamed, "the rotary settings", "config.json also spells the rotary settings as transformers 4 does, which would take its defaults otherwise.")
	}
	config := fitConfig(f.Config.Node, tensor.DType(f.options.DType))
	file, _ := f.Base().File(hf.ConfigName)
	if given, _ := f.Base().Config(); given.Node == config {
		file, err = tree.NormalizeJSON(file)
	} else {
		file, err = jsonFile(hf.ConfigName, config)
	}
	file.Name = hf.ConfigName
	f.extras = slices.Insert(f.extras, 0, file)
	return err
}

// checkFit judges the fit again, from nothing but the stored config and headers.
func (f *folder) checkFit(_ context.Context, written *Written) (check model.Check, err error) {
	var config tree.Node
	if file, stored := written.Files[hf.ConfigName]; stored {
		if config, err = tree.ReadJSON(file); err != nil {
			return check, err
		}
	}
	var tensors []tensor.Named
	for name, t := range written.Tensors {
		tensors = append(tensors, tensor.Named{Name: name, Tensor: t})
	}
	fit := f.judge(hf.NewConfig(config), tensors)
	if fit.Verdict != f.fit.Verdict {
		return check, Failure("the plan's fit was %s, and that of the written files is %s", f.fit.Verdict, fit.Verdict)
	}
	if fit.IsWhole() {
		check.Title = "Fits " + fit.Class
		check.Detail = "The stored names and shapes are those that it expects for the config.json that was written."
	}
	return check, nil
}

// fitConfig returns a config that describes the output. It drops the setting that would
// send transformers to the source's file of weights.
func fitConfig(config tree.Node, dtype tensor.DType) tree.Node {
	if config.Kind() != tree.Dict {
		return config
	}
	config = hf.NewConfig(config).Without("transformers_weights").Node
	if dtype == "" {
		return config
	}
	updated := replaceDType(config, dtype, 0, map[tree.Node]bool{})
	// Only a config of transformers gains the key: other libraries pass theirs to a constructor that may not know it.
	if config.Get("model_type").Exists() && !config.Get("torch_dtype").Exists() {
		updated.Put("dtype", dtype.Torch())
	}
	return tree.Of(updated)
}

// replaceDType goes into the configs of a model's parts. One that came from a pickle may contain itself.
func replaceDType(config tree.Node, dtype tensor.DType, depth int, seen map[tree.Node]bool) *tree.Container {
	const deepest = 8
	updated := tree.NewDict()
	seen[config] = true
	for key, value := range config.Children() {
		name := key.String()
		isPart := value.Get("model_type").Exists() || slices.Contains([]string{"text_config", "vision_config", "audio_config"}, name)
		switch {
		case name == "dtype" || name == "torch_dtype": // transformers 5 and 4
			value = tree.Of(dtype.Torch())
		case isPart && value.Kind() == tree.Dict && depth < deepest && !seen[value]:
			value = tree.Of(replaceDType(value, dtype, depth+1, seen))
		}
		updated.Put(key, value)
	}
	return updated
}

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
	const loadFile = "from safetensors.torch import load_file\n\n"
	isStateDict, class := f.loader == stateDict || f.fit.Verdict == diag.DoesNotFit, f.fit.Class
	switch {
	case isStateDict && f.options.MaxShardSize > 0:
		return "from pathlib import Path\n" + loadFile + "state_dict = {}\n" +
			"for shard in Path(\"OUTPUT\").glob(\"model*.safetensors\"):\n    state_dict |= load_file(shard)"
	case isStateDict:
		return loadFile + `state_dict = load_file("OUTPUT/model.safetensors")`
	case f.loader != transformers:
		return f.loader.snippet
	case f.generates() && f.text.usable:
		return "from transformers import " + f.text.class + ", " + class + "\n\n" + loadingLine(class) + "\n" + f.generatingLines()
	case f.generates() && f.text.class != "":
		return "from transformers import " + class + "\n\n" + loadingLine(class)
	}
	return transformersSnippet(f.Config)
}

func loadingLine(class string) string { return "model = " + class + `.from_pretrained("OUTPUT")` }

// generates reports whether the class continues a text. Its name is then one that we know, and no text from a file.
func (f *folder) generates() bool {
	return f.fit.IsWhole() && (strings.HasSuffix(f.fit.Class, "ForCausalLM") || f.fit.Class == "GPT2LMHeadModel")
}

// generatingLines has the loaded model continue a word, within its context.
func (f *folder) generatingLines() string {
	const word, enough = "The", 64
	key, length := defaultLength(f.Config.Context()) // With the other key, transformers would warn that both are set.
	prompt := `"` + word + `"`
	if f.text.found != nil && !f.text.found.Spells(word) {
		prompt = "tokenizer.decode([0])"
	}
	return fmt.Sprintf("tokenizer = %s.from_pretrained(\"OUTPUT\")\n"+
		"inputs = tokenizer(%s, return_tensors=\"pt\", return_token_type_ids=False)\n"+
		"print(tokenizer.decode(model.generate(**inputs, %s=%d, do_sample=True)[0]))",
		f.text.class, prompt, key, min(length, enough))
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
	return "from transformers import " + class + "\n\n" + loadingLine(class)
}
