package export

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/internal/format/gguf"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/nn"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tokenizer"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

const (
	ggufName      = "model.gguf"
	ggufFormat    = "GGUF"
	modelfileName = "Modelfile"
	fixNoGGUF     = "Write it as safetensors instead, for transformers."

	ggufSnippet = `llama-server -m "OUTPUT/` + ggufName + `"` + "\n" + `ollama create my-model -f "OUTPUT/` + modelfileName + `" && ollama run my-model`
)

// A ggufFile is a model on its way to llama.cpp and Ollama: one file with the weights, the settings and the tokenizer.
type ggufFile struct {
	*model.Model
	plan      *Plan
	options   option.Options
	fit       *hf.FitResult
	described *nn.GGUF
	mix       gguf.Mix
	tensors   []gguf.TensorInfo
}

func planGGUF(p *Plan, m *model.Model, o option.Options) (_ func() error, err error) {
	if o.DType != "" && o.Quantize != "" {
		err := diag.Errorf("bad-option", "Choose one of the two.", "a GGUF file has either a dtype or a quantized type")
		return nil, diag.Asking(err, diag.Ask(option.DType), diag.Ask(option.Quantize))
	}
	g := &ggufFile{Model: m, plan: p, options: o, fit: m.Fit()}
	if err := refuseForGGUF(m, g.fit); err != nil {
		return nil, err
	}
	if g.described, err = describeLoaded(m, &g.fit.Fit); err != nil {
		return nil, err
	}
	if g.mix, g.tensors, err = chooseTypes(g.described, o); err != nil {
		return nil, err
	}
	m.Changes = append(m.Changes, g.described.Changes...)
	for _, check := range g.described.Checks {
		p.checks = append(p.checks, alreadyProved(check))
	}
	p.Title = fmt.Sprintf("A GGUF file of a %s model, for llama.cpp and Ollama", g.described.Family)
	p.Format, p.Snippet, p.Fit, p.proves, p.read = ggufFormat, ggufSnippet, &g.fit.Fit, "A correct conversion", g.read
	if g.mix.Usual.DType() == "" {
		p.mix, p.Title = g.mix.Name, p.Title+", quantized to "+g.mix.Name
	}
	return g.addFiles, g.addTensors()
}

func (g *ggufFile) addTensors() error {
	items, byType := make([]item, len(g.tensors)), map[gguf.Type][]tensor.Named{}
	for i, info := range g.tensors {
		if dtype := info.Type.DType(); dtype != "" {
			items[i] = newItem(g.described.Params[i], dtype)
		} else {
			items[i] = newQuantizedItem(g.described.Params[i], info.Type)
		}
		items[i].padding, byType[info.Type] = info.Padding(), append(byType[info.Type], items[i].named())
	}
	for _, kind := range slices.Sorted(maps.Keys(byType)) {
		text := "Weights are quantized to " + kind.String() + "."
		switch {
		case kind == gguf.F32 && g.mix.Usual != kind:
			text = "Norms, biases and the like are stored in float32, as llama.cpp needs them."
		case kind.DType() != "":
			text = "Weights are stored in " + kind.DType().Torch() + "."
		}
		g.Change(model.Changed, "tensors in "+kind.String(), text, byType[kind])
	}
	if g.Tie != nil {
		g.Describe(model.Kept, "the tied head", "The head is the embedding, so it is written once.")
	}
	return g.plan.setItems(items)
}

// read checks only the list of tensors. The metadata is compared as bytes, and a wrong offset shows in the tensor's.
func (g *ggufFile) read(stored source.File) ([]tensor.Named, error) {
	isSame := func(a, b gguf.TensorInfo) bool {
		return a.Name == b.Name && a.Type == b.Type && slices.Equal(a.Shape, b.Shape)
	}
	read, err := gguf.ReadTensors(stored, stored.Size)
	if err != nil || !slices.EqualFunc(read, g.tensors, isSame) {
		return nil, cmp.Or(err, errors.New("it lists something else"))
	}
	tensors := make([]tensor.Named, len(read))
	for i, info := range read {
		tensors[i] = tensor.Named{Name: info.Name, Tensor: info.In(stored)}
	}
	return tensors, nil
}

func (g *ggufFile) addFiles() error {
	generation, err := generationConfig(g.Model) // A damaged one is refused, since it may name end tokens.
	if err != nil {
		return err
	}
	found, err := tokenizer.Locate(g.TokenizerHints(g.options.Tokenizer), g.Sources...)
	if err != nil {
		return fmt.Errorf("a GGUF file needs a tokenizer: %w", err)
	}
	vocab, err := newGGUFTokenizer(found, g.described.Vocabulary)
	if err != nil {
		return err
	}
	chat := vocab.adaptToChat()
	vocab.settleEnd()

	header := &gguf.Header{Tensors: g.tensors, Metadata: slices.Concat(g.generalKeys(vocab), g.described.Metadata, vocab.metadata())}
	encoded, size := header.Encode()
	offsets := make([]int64, len(header.Tensors))
	for i, info := range header.Tensors {
		offsets[i] = info.Offset
	}
	g.plan.addTensorFile(ggufName, size, encoded, offsets)
	modelfile := source.Bytes(modelfileName, []byte(vocab.modelfile(chat, cmp.Or(generation, g.Config.Node))))
	g.plan.addFile(modelfile, modelfile.Size)

	text := fmt.Sprintf("The file holds the tokenizer, from %s, with its %s.", found.Source, human.Count(found.Size(), "token"))
	if found.Template != nil {
		text += " It holds the chat template too."
	}
	g.Describe(model.Added, "the tokenizer", text)
	g.Describe(model.Added, "the Modelfile", "The Modelfile tells Ollama how to prompt the model, and where it stops.")
	g.Note(slices.Concat(g.fit.Findings(), g.described.Findings, found.Findings, vocab.findings)...)
	if own := g.described.OllamaTokenizer; own != "" && own != vocab.pre && (own != vocab.kind || vocab.PrefixSpace) {
		g.Note(diag.Warnf("not-for-ollama", "Run it with llama.cpp.",
			"Ollama cuts a text as the original %s does, whatever the file says. This model's tokenizer cuts it in another way.", g.described.Family))
	}
	if g.options.MaxShardSize > 0 {
		g.NoteUnused("The shard size is not used, because Ollama reads a model from one GGUF file only.")
	}
	return nil
}

func refuseForGGUF(m *model.Model, fit *hf.FitResult) error {
	switch {
	case m.Unresolved != nil:
		return m.Unresolved
	case !m.Config.Exists():
		return diag.Errorf("no-config", "Add the model's config.json, or write the weights as safetensors.", "a GGUF file needs the model's settings, and nothing here gives them")
	case m.IsQuantized():
		return diag.Errorf("quantized-cast", "Give the model as it was before it was quantized.", "this model is quantized in a way that GGUF does not have")
	}
	return fit.Refusal()
}

// describeLoaded leaves out what transformers drops as it loads the model, such as a value head. llama.cpp would not load a file with it.
func describeLoaded(m *model.Model, fit *diag.Fit) (*nn.GGUF, error) {
	loaded := m.Clone()
	loaded.Changes = nil
	loaded.LeaveOut(fit.Unexpected, "unused tensors", "The model's class has no place for these.")
	described, err := nn.ToGGUF(loaded)
	if err == nil {
		described.Changes = append(described.Changes, loaded.Changes...)
	}
	return described, err
}

func (g *ggufFile) generalKeys(vocab *ggufTokenizer) []gguf.KeyValue {
	name := g.described.Family
	if vocab.stripsAsPhi3() {
		name = "Phi3"
	} else if g.described.Architecture == "phi3" {
		name = "Phi"
	}
	return []gguf.KeyValue{
		{Key: "general.architecture", Value: g.described.Architecture},
		{Key: "general.type", Value: "model"},
		{Key: "general.name", Value: name},
		{Key: "general.file_type", Value: g.mix.FileType},
		{Key: "general.quantization_version", Value: uint32(2)},
	}
}

// chooseTypes gives each tensor its type. Without a choice each matrix keeps its dtype, and the mix is that of most weights.
func chooseTypes(described *nn.GGUF, o option.Options) (mix gguf.Mix, tensors []gguf.TensorInfo, err error) {
	weights := map[gguf.Mix]int64{}
	for _, p := range described.Params {
		value := p.Value()
		name := strings.ToLower(cmp.Or(o.Quantize, o.DType, gguf.TypeOf(value.DType()).String()))
		at := slices.IndexFunc(gguf.Mixes, func(m gguf.Mix) bool { return m.Name == name })
		if at < 0 {
			return mix, nil, diag.Errorf("bad-option", "Choose f32, f16, bf16, q8_0, q6_k, q5_k_m or q4_k_m.", "GGUF is not written as %s", human.Clip(name, 40))
		}
		own := gguf.Mixes[at]
		tensors = append(tensors, gguf.TensorInfo{Name: p.Name, Shape: value.Shape(), Type: own.TypeOf(p.Name, value.Shape(), described.Traits)})
		if weights[own] += value.Elements(); weights[own] > weights[mix] {
			mix = own
		}
	}
	return mix, tensors, nil
}

// An Alternative is one choice of output, with about its size.
type Alternative struct {
	To       string `json:"to"`
	Quantize string `json:"quantize,omitempty"`
	Bytes    int64  `json:"bytes"`
}

// listAlternatives reckons with a tokenizer of the usual size, so that it need not be read.
func (p *Plan) listAlternatives(m *model.Model, o option.Options) {
	if p.Fit == nil || p.Fit.Verdict != diag.Fits || o.Plain {
		return
	}
	described, err := describeLoaded(m, p.Fit)
	if err != nil {
		return
	}
	const bytesPerToken = 40 // with its merge
	tokenizerBytes := bytesPerToken * int64(described.Vocabulary)
	folder := Alternative{To: option.ToTransformers, Bytes: p.OutputBytes}
	if p.IsGGUF() {
		folder.Bytes = tokenizerBytes
		for _, param := range described.Params {
			values, _ := param.As(tensor.DType(o.DType))
			folder.Bytes += values.Size()
		}
	}
	p.Alternatives = []Alternative{folder}
	for _, quantize := range []string{"", "q8_0", "q6_k", "q5_k_m", "q4_k_m"} {
		_, tensors, _ := chooseTypes(described, option.Options{DType: o.DType, Quantize: quantize})
		_, size := (&gguf.Header{Tensors: tensors}).Encode()
		p.Alternatives = append(p.Alternatives, Alternative{option.ToGGUF, quantize, size + tokenizerBytes})
	}
}

// IsGGUF reports whether the output is for llama.cpp and Ollama.
func (p *Plan) IsGGUF() bool { return p.Format == ggufFormat }

// A quantized is what an item has if it is stored in blocks. Verifying it finds the loss.
type quantized struct {
	gguf.Type
	loss gguf.Loss
}

// newQuantizedItem takes a computed parameter in float32, so that quantizing is its only rounding.
func newQuantizedItem(p model.Param, kind gguf.Type) item {
	var dtype tensor.DType
	if p.Compute != nil {
		dtype = tensor.F32
	}
	values, verifyValues := p.As(dtype)
	q := &quantized{Type: kind}
	return item{param: p, output: kind.Quantize(values), quantized: q, verify: func(ctx context.Context, stored *tensor.Tensor) (err error) {
		if !p.IsCopy() {
			if err := verifyValues(tensor.WithoutProgress(ctx), values); err != nil {
				return err
			}
		}
		q.loss, err = kind.Check(ctx, stored, values)
		if wrong, is := errors.AsType[*gguf.BlockError](err); is {
			return Failure("%v", wrong)
		}
		return err
	}}
}

// A Quantization says what was lost. An error is the root mean square of the differences, as a share of that of the weights.
type Quantization struct {
	Mix   string      `json:"mix"`
	Error float64     `json:"error"`
	Types []TypeError `json:"types"`
}

// A TypeError is the error of the tensors of one type.
type TypeError struct {
	Type    string  `json:"type"`
	Tensors int     `json:"tensors"`
	Error   float64 `json:"error"`
	// Bound is what each block was held to, as a share of its largest weight.
	Bound float64 `json:"bound"`
}

// quantization sums up a verified plan, and is nil for one that has nothing quantized.
func (p *Plan) quantization() *Quantization {
	var total gguf.Loss
	losses, counts := map[gguf.Type]gguf.Loss{}, map[gguf.Type]int{}
	for _, it := range p.items {
		if q := it.quantized; q != nil {
			total, losses[q.Type] = total.Plus(q.loss), losses[q.Type].Plus(q.loss)
			counts[q.Type]++
		}
	}
	if len(counts) == 0 {
		return nil
	}
	q := &Quantization{Mix: p.mix, Error: total.Relative()}
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		q.Types = append(q.Types, TypeError{Type: kind.String(), Tensors: counts[kind], Error: losses[kind].Relative(), Bound: kind.Bound()})
	}
	return q
}

func (q *Quantization) check() model.Check {
	sentences := []string{"Every block was decoded by other code than wrote it, and held against a fresh read of the source. Each weight has the nearest value that its block can store."}
	for _, t := range q.Types {
		sentences = append(sentences, fmt.Sprintf("In %s (%s) the error is %.2g%%, and in no block above %.2g%% of its largest weight.",
			t.Type, human.Count(t.Tensors, "tensor"), 100*t.Error, 100*t.Bound))
	}
	return model.Check{Title: "Quantized, within bounds", Detail: strings.Join(sentences, " ")}
}
