package model

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A Layout is a state dict whose names are those that some trainer gives a known family.
// It does what all families share: it sorts and checks the tensors, and settles the tie.
// A family says what each name stands for, and writes the config.
type Layout struct {
	stateDict
	family, origin string // as in "GPT-2 (nanoGPT)"
	prefix         string // of the body's names in the output
	embedding      string // its role
	ownName        func(role string) string
	fill           func(context.Context, *conversion) error

	parts            map[string]part // by role
	body             []string        // the roles but the head's, in the file's order
	layers           int64
	constants, state []tensor.Named
}

// A part is a stored tensor that has a role: the name that transformers gives it, without the prefix.
type part struct {
	tensor.Named
	index int // among the stored tensors
}

// The roles of what is left out.
const (
	constantRole = "constant" // transformers makes it itself
	stateRole    = "training state"
)

// sort files each tensor by its role, and returns the names that have none, or one that is taken.
func (l *Layout) sort(roleOf func(name string) string) (foreign []string) {
	l.parts = map[string]part{}
	for i, t := range l.weights.Tensors {
		switch role := roleOf(t.Name); {
		case role == constantRole:
			l.constants = append(l.constants, t)
		case role == stateRole:
			l.state = append(l.state, t)
		case role == "" || l.has(role):
			foreign = append(foreign, t.Name)
		case role == hf.Head:
			l.parts[role] = part{t, i}
		default:
			l.parts[role], l.body = part{t, i}, append(l.body, role)
			l.layers = max(l.layers, int64(tensor.PlaceOf(role).Index)+1)
		}
	}
	return foreign
}

func (l *Layout) has(role string) bool { return l.parts[role].Tensor != nil }

// Kind names the family and the trainer.
func (l *Layout) Kind() string { return l.family + " (" + l.origin + ")" }

// IsGPT2 tells the layout that is converted or refused from those that may stay as they are.
func (l *Layout) IsGPT2() bool { return l.family == gpt2Family }

// Parameters counts tied tensors once. Where the headers do not tell, a GPT-2 is tied and a Llama is not.
func (l *Layout) Parameters() (count int64) {
	for _, role := range l.body {
		count += l.parts[role].Elements()
	}
	if l.has(l.embedding) {
		tied, known := predictTie(l.parts[hf.Head].Tensor, l.parts[l.embedding].Tensor)
		if known && !tied || !known && !l.IsGPT2() {
			count += l.parts[hf.Head].Elements()
		}
	}
	return count
}

// matrices returns the shapes that the sizes are read off, or else the first role that has no floating-point matrix.
func (l *Layout) matrices(roles ...string) (shapes []tensor.Shape, lacking string) {
	for _, role := range roles {
		p := l.parts[role]
		if p.Tensor == nil || len(p.Shape()) != 2 || p.Elements() == 0 || !p.DType().IsFloat() {
			return nil, role
		}
		shapes = append(shapes, p.Shape())
	}
	return shapes, ""
}

// trainedParameters lists what the class of a layout expects. The table has both.
func trainedParameters(config tree.Node, class string) []hf.Parameter {
	built, _ := hf.ClassNamed(config, class)
	return slices.DeleteFunc(built.Parameters, func(p hf.Parameter) bool { return p.Buffer })
}

// checkBody refuses a model that is incomplete or contradicts itself. It returns the biases that the model was built without.
func (l *Layout) checkBody(expected []hf.Parameter) (absent []hf.Parameter, err error) {
	inSomeLayer := map[string]bool{}
	for _, role := range l.body {
		inSomeLayer[withinLayer(role)] = true
	}
	for _, p := range expected {
		switch {
		case l.has(p.Name):
			err = cmp.Or(err, l.checkShape(p.Name, p.Shape))
		case strings.HasSuffix(p.Name, ".bias") && !inSomeLayer[withinLayer(p.Name)]: // bias=False holds for all layers alike.
			absent = append(absent, p)
		case err == nil:
			err = l.missing(p.Name, "")
		}
	}
	return absent, err
}

func withinLayer(name string) string {
	_, _, rest, _ := tensor.SplitLayer(name)
	return rest
}

// checkShape passes over a tensor that cannot be read, which each job reports in its own words.
func (l *Layout) checkShape(role string, want tensor.Shape) error {
	p := l.parts[role]
	if isReadable := p.Err() == nil; isReadable && (!p.DType().IsFloat() || !slices.Equal(p.Shape(), want)) {
		return misfitf("wrong-shape", "", "%s is %s %s, but the rest of this %s calls for floats of shape %s", p.Name, p.DType(), p.Shape(), l.family, want)
	}
	return nil
}

func (l *Layout) missing(role, otherFix string) error {
	return misfitf("missing-tensor", otherFix, "this %s is incomplete: %s is missing", l.family, l.ownName(role))
}

// misfits are the codes with which a layout refuses weights that are no whole model.
var misfits = []string{"missing-tensor", "wrong-shape", "config-mismatch", "missing-rank"}

// misfitf returns such a refusal.
func misfitf(code, otherFix, format string, args ...any) error {
	return diag.Errorf(code, strings.TrimSpace(otherFix+" If that is as it should be, use it with the code that trained it."), format, args...)
}

const fixOtherConfig = "Check that the config belongs to these weights."

// otherSize refuses settings that describe another model than the tensors do.
func otherSize(source, name string, stated, measured int64) error {
	return misfitf("config-mismatch", fixOtherConfig, "%s says that %s is %d, but the tensors say %d", source, name, stated, measured)
}

// contradiction refuses an answer of the user's that the files speak against.
func contradiction(question *diag.Question, name string, stated, given any) error {
	return diag.Asking(diag.Errorf("config-mismatch", "Leave it out, or correct the file.",
		"the files say that %s is %v, but %v was given", name, stated, given), question)
}

// A conversion is a model on its way from a layout to the names, the shapes and the config of transformers.
type conversion struct {
	*Model
	answers option.Options
	stored  []Param
}

// Model returns no more than the config, the parameters and what is to be said of them. It refuses what is incomplete
// or contradicts itself. If questions are open they are its Unresolved, and the config has gaps.
func (l *Layout) Model(ctx context.Context, answers option.Options) (*Model, error) {
	return l.convert(ctx, &Model{Params: Params(l.weights.Tensors)}, answers)
}

// convert takes the model whose tensors the layout was recognised in.
func (l *Layout) convert(ctx context.Context, stored *Model, answers option.Options) (*Model, error) {
	m := stored.Clone()
	m.Title, m.Converted, m.Config = "A Hugging Face "+l.family+" model", true, hf.NewConfig(hf.Dict())
	m.Params, m.Tie, m.Unresolved = nil, nil, nil
	return m, l.fill(ctx, &conversion{Model: m, answers: answers, stored: stored.Params})
}

// put sets keys of the config, each followed by its value.
func (c *conversion) put(pairs ...any) {
	for pair := range slices.Chunk(pairs, 2) {
		tree.Unwrap(c.Config.Node).Put(pair[0], pair[1])
	}
}

// add makes a parameter of a part. One that is computed keeps its own check.
func (c *conversion) add(name string, p part, steps ...tensor.Transform) {
	param := c.stored[p.index]
	for _, step := range steps {
		param = param.Then(step)
	}
	param.Name = name
	c.Params = append(c.Params, param)
}

// addHead ties the head to the embedding if it is absent or looks the same, unless the config's switch says no.
func (l *Layout) addHead(ctx context.Context, c *conversion, wanted tree.Node) (err error) {
	head, embedding := l.parts[hf.Head], l.parts[l.embedding]
	tied := head.Tensor == nil
	if !tied {
		c.add(hf.Head, head)
		if err = l.checkShape(hf.Head, embedding.Shape()); err == nil && wanted != tree.Of(false) {
			tied, err = expectTie(ctx, head.Named, embedding.Named)
		}
	}
	if c.put(hf.TieKey, tied); tied {
		c.Tie = &Tie{Head: hf.Head, Embedding: l.prefix + l.embedding}
	}
	return err
}
