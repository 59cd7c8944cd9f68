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

// planGGUF is the format of llama.cpp and Ollama: one file with the weights, the settings and the tokenizer.
func planGGUF(_ context.Context, m *model.Model, o option.Options) (*Plan, error) {
	if o.DType != "" && o.Quantize != "" {
		err := diag.Errorf("bad-option", "Choose one of the two.", "a GGUF file has either a dtype or a quantized type")
		return nil, diag.Asking(err, diag.Ask(option.DType), diag.Ask(option.Quantize))
	}
	fit := m.Fit()
	described, err := describeForGGUF(m, fit)
	if err != nil {
		return nil, err
	}
	mix, tensors, err := chooseTypes(described, o)
	if err != nil {
		return nil, err
	}
	p := &Plan{
		Title:   fmt.Sprintf("A GGUF file of a %s model, for llama.cpp and Ollama", described.Family),
		Changes: slices.Concat(m.Changes, described.Changes), SourceBytes: m.SourceBytes, Snippet: ggufSnippet, Fit: &fit.Fit, checks: checksOf(m),
	}
	if o.ForHelper {
		p.layOutGGUF(described.Params, &gguf.Header{Tensors: tensors})
		return p, p.finish()
	}
	for _, check := range described.Checks {
		p.checks = append(p.checks, func(context.Context, *Written) (model.Check, error) { return check, nil })
	}

	generation, err := generationConfig(m) // A damaged one is refused, since it may name end tokens.
	if err != nil {
		return nil, err
	}
	found, err := tokenizer.Locate(m.TokenizerHints(o.Tokenizer), m.Sources...)
	if err != nil {
		return nil, fmt.Errorf("a GGUF file needs a tokenizer: %w", err)
	}
	vocab, err := newGGUFTokenizer(found, described.Vocabulary)
	if err != nil {
		return nil, err
	}
	chat := vocab.adaptToChat()
	vocab.settleEnd()
	p.extras = []source.File{source.Bytes(modelfileName, []byte(chat.text(vocab, cmp.Or(generation, m.Config.Node))))}
	p.layOutGGUF(described.Params, &gguf.Header{Tensors: tensors, Metadata: slices.Concat(generalKeys(described, vocab, mix), described.Metadata, vocab.metadata())})
	p.describeGGUF(m, found, mix, tensors)

	m.Note(slices.Concat(fit.Findings(), described.Findings, found.Findings, vocab.findings)...)
	if own := described.OllamaTokenizer; own != "" && own != vocab.pre && (own != vocab.kind || vocab.PrefixSpace) {
		m.Note(diag.Warnf("not-for-ollama", "Run it with llama.cpp.",
			"Ollama cuts a text as the original %s does, whatever the file says. This model's tokenizer cuts it in another way.", described.Family))
	}
	if o.MaxShardSize > 0 {
		m.Note(diag.Infof("unused-option", "", "The shard size is not used, because Ollama reads a model from one GGUF file only."))
	}
	return p, p.finish()
}

func describeForGGUF(m *model.Model, fit *hf.FitResult) (*nn.GGUF, error) {
	switch {
	case m.Unresolved != nil:
		return nil, m.Unresolved
	case !m.Config.Exists():
		return nil, diag.Errorf("no-config", "Add the model's config.json, or write the weights as safetensors.", "a GGUF file needs the model's settings, and nothing here gives them")
	case m.IsQuantized():
		return nil, diag.Errorf("quantized-cast", "Give the model as it was before it was quantized.", "this model is quantized in a way that GGUF does not have")
	}
	if err := fit.Refusal(); err != nil {
		return nil, err
	}
	return describeLoaded(m, &fit.Fit)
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

func generalKeys(described *nn.GGUF, vocab *ggufTokenizer, mix gguf.Mix) []gguf.KeyValue {
	name := described.Family
	if vocab.stripsAsPhi3() {
		name = "Phi3"
	} else if described.Architecture == "phi3" {
		name = "Phi"
	}
	return []gguf.KeyValue{
		{Key: "general.architecture", Value: described.Architecture},
		{Key: "general.type", Value: "model"},
		{Key: "general.name", Value: name},
		{Key: "general.file_type", Value: mix.FileType},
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

func (p *Plan) layOutGGUF(params []model.Param, header *gguf.Header) {
	file := &container{File: File{Name: ggufName}, format: ggufFormat}
	file.header, file.Size = header.Encode()
	p.containers, p.items = []*container{file}, make([]item, len(params))
	for i, info := range header.Tensors {
		if dtype := info.Type.DType(); dtype != "" {
			p.items[i] = newItem(params[i], dtype)
		} else {
			p.items[i] = newQuantizedItem(params[i], info.Type)
		}
		p.items[i].file, p.items[i].offset, p.items[i].padding = file, info.Offset, info.Padding()
	}
	listed := header.Tensors // The metadata is compared as bytes, and a wrong offset shows in the tensor's.
	isSame := func(a, b gguf.TensorInfo) bool {
		return a.Name == b.Name && a.Type == b.Type && slices.Equal(a.Shape, b.Shape)
	}
	file.parse = func(stored source.File) ([]tensor.Named, error) {
		read, err := gguf.ReadTensors(stored, stored.Size)
		if err != nil || !slices.EqualFunc(read, listed, isSame) {
			return nil, cmp.Or(err, errors.New("it lists something else"))
		}
		tensors := make([]tensor.Named, len(read))
		for i, info := range read {
			tensors[i] = tensor.Named{Name: info.Name, Tensor: info.In(stored)}
		}
		return tensors, nil
	}
}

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

// describeGGUF adds the plan's lines.
func (p *Plan) describeGGUF(m *model.Model, found *tokenizer.Found, mix gguf.Mix, tensors []gguf.TensorInfo) {
	byType := map[gguf.Type][]tensor.Named{}
	for i, info := range tensors {
		byType[info.Type] = append(byType[info.Type], tensor.Named{Name: info.Name, Tensor: p.items[i].output})
	}
	for _, kind := range slices.Sorted(maps.Keys(byType)) {
		text := "Weights are quantized to " + kind.String() + "."
		switch {
		case kind == gguf.F32 && mix.Usual != kind:
			text = "Norms, biases and the like are stored in float32, as llama.cpp needs them."
		case kind.DType() != "":
			text = "Weights are stored in " + kind.DType().Torch() + "."
		}
		p.Changes = append(p.Changes, model.NewChange(model.Changed, "tensors in "+kind.String(), text, byType[kind]))
	}
	if m.Tie != nil {
		p.Changes = append(p.Changes, model.Change{Kind: model.Kept, Subject: "the tied head", Text: "The head is the embedding, so it is written once."})
	}
	text := fmt.Sprintf("The file holds the tokenizer, from %s, with its %s.", found.Source, human.Count(found.Size(), "token"))
	if found.Template != nil {
		text += " It holds the chat template too."
	}
	p.Changes = append(p.Changes, model.Change{Kind: model.Added, Subject: "the tokenizer", Text: text},
		model.Change{Kind: model.Added, Subject: "the Modelfile", Text: "The Modelfile tells Ollama how to prompt the model, and where it stops."})

	p.proves = "A correct conversion"
	if mix.Usual.DType() == "" {
		p.mix, p.Title = mix.Name, p.Title+", quantized to "+mix.Name
	}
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
