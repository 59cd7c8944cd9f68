package export

import (
	"cmp"
	"context"
	"path"
	"slices"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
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
	text    *textPlan // nil unless it is a language model whose tokenizer we would read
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
