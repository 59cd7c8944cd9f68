package torch

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A dialect turns the calls that torch and NumPy pickle into tensors.
type dialect struct {
	storage   func(key string, size int64) (tensor.Storage, error)
	bigEndian bool
	scripted  map[string]map[string]bool // TorchScript: the parameters and buffers of each module class
}

// A storageRef is the payload of a storage object: a typed stretch of a storage.
type storageRef struct {
	tensor.Storage
	dtype  tensor.DType
	offset int64 // in elements; a legacy file can refer to part of a storage
	err    error
}

var storageTypes = map[string]tensor.DType{
	"DoubleStorage": tensor.F64, "FloatStorage": tensor.F32, "HalfStorage": tensor.F16, "BFloat16Storage": tensor.BF16,
	"LongStorage": tensor.I64, "IntStorage": tensor.I32, "ShortStorage": tensor.I16, "CharStorage": tensor.I8,
	"ByteStorage": tensor.U8, "BoolStorage": tensor.Bool, "ComplexFloatStorage": tensor.C64, "ComplexDoubleStorage": tensor.C128,
	"UntypedStorage": tensor.U8, "_UntypedStorage": tensor.U8,
	"QInt8Storage": tensor.I8, "QUInt8Storage": tensor.U8, "QInt32Storage": tensor.I32,
	"QUInt4x2Storage": tensor.U8, "QUInt2x4Storage": tensor.U8,
}

func lastName(class string) string { return class[strings.LastIndexByte(class, '.')+1:] }

// Persistent resolves ("storage", class, key, device, count[, view]) and, in
// legacy files, ("module", class, file, source).
func (d *dialect) Persistent(id tree.Node) (tree.Node, error) {
	if kind, _ := id.At(0).Text(); kind == "module" && id.At(1).Exists() {
		return id.At(1), nil
	} else if kind != "storage" || d.storage == nil {
		return tree.Of(&tree.Container{Kind: tree.Object, Class: "persistent_id", Args: []tree.Node{id}}), nil
	}
	class := id.At(1).Class()
	dtype, known := storageTypes[lastName(class)]
	count, counted := id.At(4).Int()
	key := id.At(2).String()
	if !known || !counted || len(key) > maxName || (tensor.Shape{count}).Elements() < 0 {
		return tree.Node{}, diag.Errorf("bad-storage", fixDamaged, "it refers to a storage of an unknown type or size: %s", tree.Repr(id, 120))
	}
	ref := &storageRef{dtype: dtype}
	ref.Storage, ref.err = d.storage(key, dtype.Bytes(count))
	if view := id.At(5); view.IsSet() {
		if ref.offset, counted = view.At(1).Int(); !counted || ref.offset < 0 || ref.offset > count {
			ref.err = errMalformed
		}
	}
	return tree.Of(&tree.Container{Kind: tree.Object, Class: class, Payload: ref}), nil
}

// Call implements [pickle.Dialect].
func (d *dialect) Call(class string, args []tree.Node) tree.Node {
	first := pickle.Arg(args, 0)
	switch class {
	case "torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2":
		return tree.Of(d.dense(args, tree.Node{}, pickle.Arg(args, 6)))
	case "torch._utils._rebuild_tensor_v3":
		return tree.Of(d.dense(args, pickle.Arg(args, 6), pickle.Arg(args, 7)))
	case "torch._utils._rebuild_parameter", "torch.nn.parameter.Parameter", "torch._utils._rebuild_device_tensor_from_cpu_tensor",
		"torch.jit._pickle.build_intlist", "torch.jit._pickle.build_doublelist", "torch.jit._pickle.build_boollist",
		"torch.jit._pickle.build_tensorlist", "torch.jit._pickle.restore_type_tag", "torch.torch_version.TorchVersion":
		return first
	case "torch._utils._rebuild_parameter_with_state":
		return withAttributes(first, "torch.nn.parameter.Parameter", pickle.Arg(args, 3))
	case "torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type", "torch.tensor._rebuild_from_type":
		return subclass(first, pickle.Arg(args, 1).Class(), pickle.Arg(args, 3))
	case "torch._dynamo.eval_frame.OptimizedModule":
		return compiled(class, first)
	case "torch.fx.graph_module.reduce_graph_module": // Its argument is the module's state.
		return tree.Of(&tree.Container{Kind: tree.Object, Class: "torch.fx.GraphModule", State: first})
	case "torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_xla_tensor":
		return fromNumPy(first, pickle.Arg(args, 1))
	}
	if t := unsupported(class, args); t != nil {
		return tree.Of(t)
	}
	return callNumPy(class, args)
}

// Built implements [pickle.Dialect].
func (d *dialect) Built(object *tree.Container) (copied int) {
	state := object.State
	switch class := object.Class; {
	case isNumPy(class, "multiarray._reconstruct"):
		becomeTensor(object, array(state.At(1), state.At(2), state.At(3), state.At(4)))
	case class == "torch.nn.parameter.Parameter" || class == "torch.autograd.variable.Variable": // torch 0.3
		becomeTensor(object, state.At(0).Tensor())
	case strings.HasPrefix(class, "torch.") && strings.HasSuffix(class, "Tensor") && storageOf(state.At(0)) != nil: // torch 0.1
		becomeTensor(object, d.dense([]tree.Node{state.At(0), state.At(1), state.At(2), state.At(3)}, tree.Node{}, tree.Node{}))
	case d.scripted[class] != nil:
		return flattenScripted(object, d.scripted[class])
	case state.Get("_parameters").Exists() && state.Get("_modules").Exists():
		return flattenModule(object)
	case strings.HasPrefix(class, "omegaconf."):
		return flattenOmegaConf(object)
	}
	return 0
}

func becomeTensor(object *tree.Container, t *tensor.Tensor) {
	if t != nil {
		*object = tree.Container{Kind: tree.Tensor, Class: object.Class, Payload: t}
	}
}

// withAttributes keeps the class and the Python attributes that a tensor carries.
func withAttributes(inner tree.Node, class string, state tree.Node) tree.Node {
	if inner.Tensor() == nil {
		return inner
	}
	return tree.Of(&tree.Container{Kind: tree.Tensor, Class: class, Payload: inner.Tensor(), State: state})
}

// subclass rebuilds an instance of a Tensor subclass. One that only wraps other
// tensors has no bytes of its own. A DTensor stays an object, to be gathered from
// the ranks' files; for the others, such as quantized weights, there is no way back.
func subclass(inner tree.Node, class string, state tree.Node) tree.Node {
	switch wrapper := tree.Unwrap(inner); {
	case inner.Class() == "torch._utils._rebuild_wrapper_subclass" && inner.Kind() == tree.Object:
		if strings.HasPrefix(class, "torch.distributed.") && lastName(class) == "DTensor" {
			return tree.Of(&tree.Container{Kind: tree.Object, Class: class, Args: wrapper.Args, State: state})
		}
		inner = tree.Of(refused(pickle.Arg(wrapper.Args, 1), pickle.Arg(wrapper.Args, 2), "tensor-subclass",
			"Turn it into an ordinary tensor in PyTorch (dequantize it, say) and save again.",
			"it is a "+class+", a tensor subclass whose values only its own code can compute"))
	case inner.Tensor() == nil:
		return tree.Node{}
	}
	return withAttributes(inner, class, state)
}

const transientBuffers = "_non_persistent_buffers_set"

// registries are the attributes that state_dict() goes through.
var registries = []string{"_parameters", "_buffers", "_modules"}

// nameOf clips, because a small file can name one huge string a million times.
func nameOf(key tree.Node) string {
	name, _ := key.Text()
	return human.Clip(name, maxName)
}

// flattenModule lays an nn.Module out as Python shows it, so that the path of a
// parameter is its name in state_dict().
func flattenModule(module *tree.Container) (copied int) {
	state := module.State
	transient := map[string]bool{}
	for _, name := range state.Get(transientBuffers).Children() {
		transient[nameOf(name)] = true
	}
	module.State, module.Payload = tree.Node{}, tree.Module{}
	for key, value := range state.Children() {
		// Every module has a dozen empty tables of hooks.
		name := nameOf(key)
		noise := strings.HasPrefix(name, "_") && (!value.IsSet() || value.Kind() == tree.Dict && value.Len() == 0)
		if !noise && name != transientBuffers && !slices.Contains(registries, name) {
			module.PutItem(tree.Item{Key: key, Value: value, Unsaved: true})
		}
	}
	for _, registry := range registries {
		for key, value := range state.Get(registry).Children() {
			module.PutItem(tree.Item{Key: key, Value: value, Unsaved: registry == "_buffers" && transient[nameOf(key)]})
		}
	}
	return len(module.Items) + state.Get(transientBuffers).Len()
}

// compiled rebuilds torch.compile's wrapper, which is pickled as a call of its
// constructor. Older versions pickle it like any module, without an argument.
func compiled(class string, inner tree.Node) tree.Node {
	if !inner.Exists() {
		return tree.Node{}
	}
	wrapper := &tree.Container{Kind: tree.Object, Class: class, Payload: tree.Module{}}
	wrapper.Put("_orig_mod", inner)
	return tree.Of(wrapper)
}

// flattenScripted is flattenModule for a TorchScript module, whose attributes are
// all alike in the pickle: saved names those that its code declares as weights.
func flattenScripted(module *tree.Container, saved map[string]bool) (copied int) {
	state := module.State
	if state.Kind() != tree.Dict {
		return 0
	}
	module.State, module.Payload = tree.Node{}, tree.Module{}
	for key, value := range state.Children() {
		module.PutItem(tree.Item{Key: key, Value: value, Unsaved: !saved[nameOf(key)] && !tree.IsModule(value)})
	}
	return len(module.Items)
}

// flattenOmegaConf turns Hydra's configs into the dicts and lists that they stand
// for. As pickled, every value is an object of its own, buried among metadata.
func flattenOmegaConf(config *tree.Container) (copied int) {
	content := config.State.Get("_content")
	if content.Kind() != tree.Dict && content.Kind() != tree.List {
		return 0
	}
	*config = tree.Container{Kind: content.Kind(), Class: config.Class}
	for _, item := range tree.Unwrap(content).Items {
		if value := item.Value.Get("_val"); value.Exists() && item.Value.Kind() == tree.Object {
			item.Value = value
		}
		config.PutItem(item)
	}
	return len(config.Items)
}

// readScript reads a TorchScript archive. Its code is only searched for the names of weights.
func (a *archive) readScript(ctx context.Context) (err error) {
	a.Format = "TorchScript"
	if a.dialect.scripted, err = a.scriptedClasses(ctx); err != nil {
		return err
	}
	constants, err := a.load(ctx, "constants")
	if err != nil {
		return err
	}
	if a.Root, err = a.load(ctx, "data"); err != nil {
		return err
	}
	if tree.IsModule(a.Root) && constants.Len() > 0 {
		tree.Unwrap(a.Root).PutItem(tree.Item{Key: tree.Of("CONSTANTS"), Value: constants, Unsaved: true})
	}
	a.Findings = append(a.Findings, diag.Warnf("torchscript", "Its weights can be exported without it.",
		"This TorchScript archive holds code for %s, which torch.jit.load would compile. That code was not examined.",
		human.Count(len(a.dialect.scripted), "module")).By(diag.NotChecked))
	return nil
}

var (
	moduleClass = regexp.MustCompile(`(?m)^class (\w+)\(Module\):\n\s*__parameters__ = \[(.*)\]\n(?:\s*__buffers__ = \[(.*)\])?`)
	quoted      = regexp.MustCompile(`"([^"]*)"`)
)

// scriptedClasses returns the names of each module class's parameters and buffers.
func (a *archive) scriptedClasses(ctx context.Context) (map[string]map[string]bool, error) {
	classes := map[string]map[string]bool{}
	var total int
	for _, key := range slices.Sorted(maps.Keys(a.entries)) {
		if !strings.HasPrefix(key, "code/") || !strings.HasSuffix(key, ".py") {
			continue
		}
		code, err := a.text(ctx, key)
		if err != nil {
			return nil, err
		}
		if total += len(code); total > pickle.MaxSize/4 {
			return nil, tree.TooLarge("its TorchScript code is larger than %d MiB", pickle.MaxSize/4>>20)
		}
		_, file, _ := strings.Cut("/"+a.entries[key].name, "/code/__torch__")
		module := "__torch__" + strings.ReplaceAll(strings.TrimSuffix(file, ".py"), "/", ".")
		for _, class := range moduleClass.FindAllStringSubmatch(code, -1) {
			saved := map[string]bool{}
			for _, name := range quoted.FindAllStringSubmatch(class[2]+class[3], -1) {
				saved[name[1]] = true
			}
			classes[module+"."+class[1]] = saved
		}
	}
	return classes, nil
}
