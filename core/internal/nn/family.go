package nn

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Family is an architecture that runs. Each is one file of this package, which passes it to [register].
type Family struct {
	Name      string // "GPT-2"
	ModelType string // as config.json has it

	prefix  string         // of the names of all tensors but the head
	buffers *regexp.Regexp // constants that older versions saved, and transformers passes over
	// ropeTheta is the default of rope_theta if that is not 10000. The table of classes has all other defaults.
	ropeTheta float64
	// build reads the settings and takes the weights, for all of the network but its head.
	build func(*builder)
	gguf  llamaCpp
}

var families = map[string]*Family{}

// register returns something only so that a declaration can call it.
func register(f *Family) *Family { //nolint:unparam // See above.
	families[f.ModelType] = f
	return f
}

// FamilyOf returns the family of a config.json, or nil if it is of none that runs.
func FamilyOf(config tree.Node) *Family { return families[hf.NewConfig(config).ModelType()] }

// FamilyNames lists the families in words: "Gemma 3, GPT-2 or Llama".
func FamilyNames() string {
	var names []string
	for _, modelType := range slices.Sorted(maps.Keys(families)) {
		names = append(names, families[modelType].Name)
	}
	return strings.Join(names[:len(names)-1], ", ") + " or " + names[len(names)-1]
}

// Setting returns the value that transformers would use for a key.
func (f *Family) Setting(config tree.Node, key string) tree.Node {
	if key == "rope_theta" && f.ropeTheta != 0 && !config.Get(key).Exists() {
		return tree.Of(f.ropeTheta)
	}
	return hf.SettingOf(config, key)
}

const (
	fixElsewhere = "Run it with transformers, or with the code that trained it."
	fixConfig    = "Check that the config belongs to these weights."
)

// A builder hands a family its settings and its weights. It keeps the first error, so that a family reads as a plain list.
type builder struct {
	model   *model.Model
	family  *Family
	prefix  string // of the body's names: the family's, or none in a model that was saved without its head
	unused  map[string]model.Param
	network *Network
	err     error
	forGGUF bool // which changes how a refusal is worded

	settings   map[string]tree.Node // those read so far, since each reading evaluates the config anew
	rotaries   map[rope]*rotary
	normOffset float32 // what the weights of norms are stored less
}

func (b *builder) build(s *Store) {
	b.network = &Network{Family: b.family, store: s}
	b.settings, b.unused, b.rotaries = map[string]tree.Node{}, map[string]model.Param{}, map[rope]*rotary{}
	for _, t := range b.model.Params {
		b.unused[t.Name] = t
		if strings.HasPrefix(t.Name, b.family.prefix) {
			b.prefix = b.family.prefix
		}
	}
	b.refuseUnless("quantization_config", !b.setting("quantization_config").IsSet())
	b.refuseUnless("is_causal", !b.setting("is_causal").IsSet() || b.is("is_causal"))
	b.family.build(b)
	b.network.head = b.head()
	b.refuseLeftovers()
}

func (b *builder) addSublayers(all ...sublayer) {
	b.network.sublayers = append(b.network.sublayers, all...)
}

func (b *builder) setting(key string) tree.Node {
	if _, isRead := b.settings[key]; !isRead {
		b.settings[key] = b.family.Setting(b.model.Config.Node, key)
	}
	return b.settings[key]
}

// is returns a setting that is a switch.
func (b *builder) is(key string) bool {
	on, _ := b.setting(key).Bool()
	return on
}

func (b *builder) fail(err error) { b.err = cmp.Or(b.err, err) }

// refuse names a setting whose value the forward pass does not implement.
func (b *builder) refuse(key string, value tree.Node) {
	if b.forGGUF {
		b.fail(diag.Errorf("unsupported-setting", fixNoGGUF,
			"the config sets %s to %s, which cannot be written as GGUF for a %s", key, tree.Repr(value, 80), b.family.Name))
	}
	b.fail(diag.Errorf("unsupported-setting", fixElsewhere,
		"the config sets %s to %s, which is not implemented", key, tree.Repr(value, 80)))
}

func (b *builder) refuseUnless(key string, implemented bool) {
	if !implemented {
		b.refuse(key, b.setting(key))
	}
}

// size returns a setting that counts something. After an error it is 1, which is safe to compute with.
func (b *builder) size(key string) int {
	n, _ := b.setting(key).Int()
	if n < 1 || n > 1<<30 {
		b.failSetting(key, b.setting(key), "a positive whole number")
		return 1
	}
	return int(n)
}

// sizeOr is for a setting that follows from others if it is null, or absent and without a default.
func (b *builder) sizeOr(key string, derived int) int {
	if !b.setting(key).IsSet() {
		return derived
	}
	return b.size(key)
}

// positive returns the value of a setting, which has to be a number above zero.
func (b *builder) positive(key string, value tree.Node) float64 {
	number, _ := value.Float()
	if number <= 0 || !diag.Number(number).Finite() {
		b.failSetting(key, value, "a positive number")
		return 1
	}
	return number
}

func (b *builder) number(key string) float64 { return b.positive(key, b.setting(key)) }

func (b *builder) failSetting(key string, value tree.Node, wanted string) {
	b.fail(diag.Errorf("bad-config", fixConfig, "the config gives %s as %s, and it has to be %s", key, tree.Repr(value, 40), wanted))
}

// eachLayer builds the layers, and stops at an error, since a config can ask for any number.
func (b *builder) eachLayer(build func(layer int)) {
	for layer := 0; layer < b.network.layers && b.err == nil; layer++ {
		build(layer)
	}
}

func (b *builder) has(name string) bool {
	_, found := b.unused[b.prefix+name]
	return found
}

// take returns a tensor of the body, which has to have the shape that the config calls for.
func (b *builder) take(name string, shape ...int) model.Param {
	name = b.prefix + name
	t, found := b.unused[name]
	if !found {
		b.fail(diag.Errorf("missing-tensor", fixConfig, "the model is incomplete: %s is missing", name))
		return model.Param{Name: name, Source: tensor.Zeros(tensor.F32, tensor.Shape{1, 1})}
	}
	delete(b.unused, name)
	b.check(t, shape)
	return t
}

func (b *builder) check(t model.Param, shape []int) {
	want, value := make(tensor.Shape, len(shape)), t.Value()
	for i, n := range shape {
		want[i] = int64(n)
	}
	switch {
	case value.Err() != nil:
		b.fail(aboutTensor(t.Name, value.Err()))
	case !value.DType().IsFloat():
		b.fail(diag.Errorf("unsupported-dtype", "Give the model as it was before it was quantized.",
			"%s is %s, and only float32, float16 and bfloat16 can run", t.Name, value.DType().Torch()))
	case !slices.Equal(value.Shape(), want):
		b.fail(diag.Errorf("wrong-shape", fixConfig, "%s has the shape %s, but the config calls for %s", t.Name, value.Shape(), want))
	}
}

// refuseLeftovers keeps a model from running without some of its weights.
func (b *builder) refuseLeftovers() {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(b.unused)), b.family.buffers.MatchString)
	if len(names) > 0 {
		b.fail(diag.Errorf("unused-tensor", fixElsewhere,
			"the forward pass of %s has no place for %s", b.family.Name, human.List(names, 3)))
	}
}

func (b *builder) vector(name string, size int) *matrix {
	return b.network.store.matrix(b.take(name, size))
}

// bias returns nil for a module that has none.
func (b *builder) bias(module string, size int) *matrix {
	if !b.has(module + ".bias") {
		return nil
	}
	return b.vector(module+".bias", size)
}

func (b *builder) norm(module string, size int, epsilonKey string) norm {
	epsilon := b.number(epsilonKey)
	weight := b.vector(module+".weight", size)
	weight.offset = b.normOffset
	return norm{weight: weight, bias: b.bias(module, size), epsilon: epsilon}
}

func (b *builder) embedding(module string, rows, width int) *matrix {
	m := b.network.store.matrix(b.take(module+".weight", rows, width))
	b.network.embeddings = append(b.network.embeddings, m)
	return m
}

func (b *builder) linear(module string, in, out int) *linear {
	return b.newLinear(b.take(module+".weight", out, in), b.bias(module, out))
}

// stackedLinears are the layers whose weights one tensor holds, one after another. After an error there are none.
func (b *builder) stackedLinears(name string, count, in, out int) (all []*linear) {
	stack := b.take(name, count, out, in)
	for i := 0; i < count && b.err == nil; i++ {
		all = append(all, &linear{weight: b.network.store.slice(stack, i)})
	}
	b.network.linears = append(b.network.linears, all...)
	return all
}

// conv1D is a linear layer that transformers stores as in × out. A source that has it the other way is read as it is.
func (b *builder) conv1D(module string, in, out int) *linear {
	return b.newLinear(transposed(b.take(module+".weight", in, out)), b.bias(module, out))
}

// transposed undoes a transpose, rather than adding a second.
func transposed(weight model.Param) model.Param {
	if _, is := weight.Transform.(tensor.Transpose); is {
		weight.Transform = nil
		return weight
	}
	return weight.Then(tensor.Transpose{})
}

func (b *builder) newLinear(weight model.Param, bias *matrix) *linear {
	store := b.network.store
	l := &linear{weight: store.matrix(weight), bias: bias}
	update := weight.Update
	_, transposed := weight.Transform.(tensor.Transpose)
	// After any other transform, the rows of B would no longer be those of the weight.
	outputsInOrder := weight.Transform == nil || transposed
	if update != nil && outputsInOrder && update.Transposed == transposed {
		weight.Compute = nil // What is left is the base.
		l.lowRank = store.newLowRank(weight, *update)
	}
	b.network.linears = append(b.network.linears, l)
	return l
}

// head takes a stored head at its word even if it seems to repeat the embedding. Loading finds out whether it does.
func (b *builder) head() *linear {
	n := b.network
	embedding := n.embeddings[0]
	head, stored := b.unused[hf.Head]
	delete(b.unused, hf.Head)
	if !stored {
		if !b.is(hf.TieKey) {
			b.fail(diag.Errorf("missing-tensor", "Give the model with its head.",
				"the model has no %s to predict tokens with", hf.Head))
		}
		l := &linear{weight: embedding}
		n.linears = append(n.linears, l)
		return l
	}
	b.check(head, []int{n.Vocabulary, n.width})
	l := b.newLinear(head, nil)
	if b.model.Tie != nil && l.weight != embedding {
		l.weight.twin = embedding
	}
	return l
}

func (b *builder) activation(key string) activation {
	name, _ := b.setting(key).Text()
	b.refuseUnless(key, activations[name] != nil)
	return activations[name]
}
