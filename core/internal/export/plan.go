// Package export writes tensors as safetensors, reads them back and verifies them.
//
// A job describes its output as a [Recipe]. [New] makes every refusal that the
// headers allow and returns a [Plan] that the user can read. [Plan.Write] publishes
// the files only once they are verified.
package export

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Options are the user's choices about any output.
type Options struct {
	// DType, if set, is what floating-point tensors are rounded to: F32, F16 or BF16.
	DType tensor.DType `json:"dtype,omitempty"`
	// MaxShardSize, if set, splits the tensors over files of at most this many
	// bytes of data. A larger tensor gets a file of its own.
	MaxShardSize int64 `json:"max_shard_size,omitempty"`
}

// A Recipe says what a job wants written.
type Recipe struct {
	Title    string  // what the output is: "A Hugging Face GPT-2 model"
	FileName string  // of the tensors; "model.safetensors" by default
	Entries  []Entry // in the order in which their sources are best read
	Metadata map[string]string
	Config   checkpoint.Node // written as config.json, if it exists
	Extras   []source.File   // copied under their base names

	Changes     []Change
	SourceBytes int64
	Snippet     string // Python that loads the result from the folder "OUTPUT"; it must hold no text from a file

	// Fit is that of the model that the entries make up, if they are one.
	Fit *diag.Fit

	// Checks run on the read-back output after the tensors have been verified. One that returns no title is not listed.
	Checks []func(context.Context, *Written) (Check, error)
	// Untied is written instead if a twin turns out to differ.
	Untied *Recipe
}

// An Entry is one tensor of the output.
type Entry struct {
	tensor.Named
	// Transpose writes the transpose of the tensor, and checks it by another route.
	Transpose bool
	// Transform rearranges the tensor, before any transpose, and is checked by another route too.
	Transform tensor.Transform
	// Twin is left out as a copy of this tensor, which verification confirms.
	Twin tensor.Named
	// Verify replaces the bit-for-bit comparison, for a tensor that is computed. It may
	// run beside others. Say what it proves in one of the recipe's Checks.
	Verify func(ctx context.Context, written *tensor.Tensor) error
}

// A ChangeKind sorts the differences between source and output.
type ChangeKind string

// The kinds of change.
const (
	Kept       ChangeKind = "kept"
	Renamed    ChangeKind = "renamed"
	Transposed ChangeKind = "transposed"
	Changed    ChangeKind = "changed"
	Added      ChangeKind = "added"
	LeftOut    ChangeKind = "left-out"
)

// A Change is one line of a plan.
type Change struct {
	Kind    ChangeKind `json:"kind"`
	Subject string     `json:"subject"` // a few words: "optimizer state"
	Text    string     `json:"text"`    // a sentence
	Count   int        `json:"count"`
	Bytes   int64      `json:"bytes"`           // of the tensors concerned
	Names   []string   `json:"names,omitempty"` // the first few
}

// NewChange returns a change that concerns the given tensors.
func NewChange(kind ChangeKind, subject, text string, tensors []tensor.Named) Change {
	const shown = 50
	change := Change{Kind: kind, Subject: subject, Text: text, Count: len(tensors)}
	for _, t := range tensors {
		if change.Bytes += t.Size(); len(change.Names) < shown {
			change.Names = append(change.Names, human.Clip(t.Name, 300))
		}
	}
	return change
}

// A File is one file of the output.
type File struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
}

// A Plan is an output that is ready to be written.
type Plan struct {
	Title       string   `json:"title"`
	Changes     []Change `json:"changes"`
	Tensors     int      `json:"tensors"`
	Files       []File   `json:"files"`
	Config      string   `json:"config,omitempty"` // the text of config.json
	SourceBytes int64    `json:"source_bytes"`
	OutputBytes int64    `json:"output_bytes"`
	Snippet     string   `json:"snippet"`
	// Fit is nil if the output is no model. A report has it at its top.
	Fit *diag.Fit `json:"-"`

	recipe  Recipe
	options Options
	items   []item
	shards  []*shard
	extras  []source.File
}

// An item is an entry on its way into a shard.
type item struct {
	Entry
	rounded *tensor.Tensor // the source in the output's dtype
	steps   tensor.Chain
	output  *tensor.Tensor
	shard   *shard
}

func (it item) offset() int64 { return it.shard.layout.Offsets[it.Name] }

// uncast returns the output as it would be in the source's dtype.
func (it item) uncast() *tensor.Tensor { return it.steps.Apply(it.Tensor) }

// New lays out the files of a recipe.
func New(recipe Recipe, options Options) (*Plan, error) {
	if !slices.Contains([]tensor.DType{"", tensor.F32, tensor.F16, tensor.BF16}, options.DType) {
		err := diag.Errorf("bad-dtype", "Choose f32, f16 or bf16.", "tensors cannot be written as %s", options.DType)
		return nil, diag.Asking(err, diag.Ask(option.DType, "f32", "f16", "bf16"))
	}
	p := &Plan{
		Title: recipe.Title, Changes: slices.Clone(recipe.Changes), Tensors: len(recipe.Entries),
		SourceBytes: recipe.SourceBytes, Snippet: recipe.Snippet, Fit: recipe.Fit, recipe: recipe, options: options,
	}
	p.addItems()
	if err := refuseUnreadable(p.items); err != nil {
		return nil, err
	}
	metadata := map[string]string{}
	maps.Copy(metadata, recipe.Metadata)
	metadata["format"] = "pt"
	if err := p.layOut(cmp.Or(recipe.FileName, "model.safetensors"), metadata); err != nil {
		return nil, err
	}
	if recipe.Config.Exists() {
		config, err := tree.WriteJSON(fitConfig(recipe.Config, options.DType))
		if err != nil {
			return nil, err
		}
		p.Config, p.extras = string(config), append(p.extras, source.Bytes("config.json", config))
	}
	for _, extra := range recipe.Extras {
		extra.Name = path.Base(extra.Name)
		p.extras = append(p.extras, extra)
	}
	for _, s := range p.shards {
		p.Files = append(p.Files, File{Name: s.name, Size: s.layout.Size})
	}
	for _, extra := range p.extras {
		p.Files = append(p.Files, File{Name: extra.Name, Size: extra.Size})
	}
	for _, file := range p.Files {
		p.OutputBytes += file.Size
	}
	return p, nil
}

func refuseUnreadable(items []item) error {
	bad := lists.Where(items, func(it item) bool { return it.output.Err() != nil })
	if len(bad) == 0 {
		return nil
	}
	name := human.Clip(bad[0].Name, 200)
	if len(bad) > 1 {
		name += " (and " + human.Count(len(bad)-1, "other tensor") + ")"
	}
	return fmt.Errorf("%s cannot be written: %w", name, cmp.Or(bad[0].Err(), bad[0].output.Err()))
}

func (p *Plan) addItems() {
	var cast []tensor.Named
	p.items = make([]item, 0, len(p.recipe.Entries))
	for _, e := range p.recipe.Entries {
		it := item{Entry: e, rounded: p.round(e.Tensor)}
		if e.Transform != nil {
			it.steps = append(it.steps, e.Transform)
		}
		if e.Transpose {
			it.steps = append(it.steps, tensor.Transpose{})
		}
		it.output = it.steps.Apply(it.rounded)
		if it.rounded != e.Tensor {
			cast = append(cast, tensor.Named{Name: e.Name, Tensor: it.uncast()})
		}
		p.items = append(p.items, it)
	}
	if len(cast) > 0 {
		p.Changes = append(p.Changes, NewChange(Changed, "the cast to "+p.options.DType.Torch(),
			fmt.Sprintf("Floating-point tensors are cast to %s, rounded as torch rounds. Others, float8 among them, keep their dtype.", p.options.DType.Torch()), cast))
	}
}

func (p *Plan) round(t *tensor.Tensor) *tensor.Tensor {
	if p.options.DType == "" || !t.DType().IsFloat() {
		return t
	}
	return t.Cast(p.options.DType)
}

// Entries returns what the plan writes, before any cast.
func (p *Plan) Entries() []Entry { return slices.Clone(p.recipe.Entries) }
