package torch

import (
	"context"
	"math"
	"math/big"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Limits on one tensor. docs/formats.md lists them.
const (
	maxName = 256 // of a storage or an attribute
	// With a stride of 0, a few bytes can declare a tensor of any size.
	maxExpansion = 1 << 30
)

var errMalformed = diag.Errorf("bad-tensor", fixDamaged, "its description is damaged")

// DType returns the dtype that a global such as torch.float32 names.
func DType(global tree.Node) (tensor.DType, bool) {
	name, ok := strings.CutPrefix(global.Class(), "torch.")
	dtype, known := tensor.ParseDType(name)
	return dtype, ok && known
}

func storageOf(n tree.Node) *storageRef {
	if c := tree.Unwrap(n); c != nil {
		ref, _ := c.Payload.(*storageRef)
		return ref
	}
	return nil
}

// dense rebuilds a tensor from (storage, offset, shape, strides). The dtype is
// the storage's unless one is given. Flags holds lazy negation and conjugation.
func (d *dialect) dense(args []tree.Node, given, flags tree.Node) *tensor.Tensor {
	ref, shape, strides := storageOf(pickle.Arg(args, 0)), tree.Dims(pickle.Arg(args, 2)), tree.Dims(pickle.Arg(args, 3))
	offset, hasOffset := pickle.Arg(args, 1).Int()
	if ref == nil || shape == nil || strides == nil || !hasOffset || offset < 0 || offset > 1<<56 {
		return tensor.Unreadable(tensor.U8, shape, errMalformed)
	}
	dtype, known := ref.dtype, true
	if given.Exists() {
		dtype, known = DType(given)
	}
	switch {
	case !known:
		return refused(given, pickle.Arg(args, 2), "unknown-dtype", "Cast it to a common dtype in PyTorch and save again.",
			"its dtype "+tree.Repr(given, 60)+" is not one that safetensors holds")
	case dtype == tensor.F4:
		return unpackF4(d.view(ref, tensor.U8, shape, offset, strides))
	}
	negated, _ := flags.Get("neg").Bool()
	conjugated, _ := flags.Get("conj").Bool()
	return flipSigns(d.view(ref, dtype, shape, offset, strides), negated, conjugated)
}

func (d *dialect) view(ref *storageRef, dtype tensor.DType, shape tensor.Shape, offset int64, strides []int64) *tensor.Tensor {
	if ref.err != nil && shape.Elements() != 0 {
		return tensor.Unreadable(dtype, shape, ref.err)
	}
	switch t := tensor.View(dtype, shape, ref.Storage, ref.offset+offset, strides); {
	case t.Err() == nil && t.Size() > maxExpansion && t.Size()-maxExpansion > ref.Size():
		return tensor.Unreadable(dtype, shape, tree.TooLarge("it expands %s of storage to %s", human.Bytes(ref.Size()), human.Bytes(t.Size())))
	case d.bigEndian:
		return swapBytes(t)
	default:
		return t
	}
}

// unpackF4 counts the two values in each byte, as safetensors does.
func unpackF4(packed *tensor.Tensor) *tensor.Tensor {
	shape := slices.Clone(packed.Shape())
	if len(shape) == 0 {
		shape = tensor.Shape{1}
	}
	shape[len(shape)-1] *= 2
	return packed.Reinterpret(tensor.F4, shape)
}

func isComplex(dtype tensor.DType) bool { return dtype[0] == 'C' }

// eachNumber returns t with change applied to the bytes of every real number in it.
func eachNumber(t *tensor.Tensor, change func(number []byte, imaginary bool)) *tensor.Tensor {
	width, pairs := int(t.DType().Bytes(1)), isComplex(t.DType())
	if pairs {
		width /= 2
	}
	return t.Map(t.DType(), 1, func(context.Context) (tensor.MapFunc, error) {
		return func(dst, src []byte, _ int64) error {
			copy(dst, src)
			for i := 0; i < len(dst); i += width {
				change(dst[i:i+width], pairs && i/width%2 == 1)
			}
			return nil
		}, nil
	})
}

func swapBytes(t *tensor.Tensor) *tensor.Tensor {
	if t.DType().Bits() <= 8 {
		return t
	}
	return eachNumber(t, func(number []byte, _ bool) { slices.Reverse(number) })
}

func flipSigns(t *tensor.Tensor, negated, conjugated bool) *tensor.Tensor {
	dtype := t.DType()
	switch {
	case !negated && (!conjugated || !isComplex(dtype)):
		return t
	case dtype.IsFloat() || isComplex(dtype):
		return eachNumber(t, func(number []byte, imaginary bool) {
			if negated != (conjugated && imaginary) {
				number[len(number)-1] ^= 0x80
			}
		})
	case dtype[0] == 'I' || dtype[0] == 'U':
		return eachNumber(t, func(number []byte, _ bool) {
			carry := 1
			for i, b := range number {
				sum := int(^b) + carry
				number[i], carry = byte(sum), sum>>8
			}
		})
	}
	return tensor.Unreadable(dtype, t.Shape(), errMalformed)
}

// unsupported returns the tensors that can be listed, but have no dense bytes.
func unsupported(class string, args []tree.Node) *tensor.Tensor {
	first, second := pickle.Arg(args, 0), pickle.Arg(args, 1)
	switch class {
	case "torch._utils._rebuild_meta_tensor_no_storage":
		return refused(first, second, "meta", "Save the model after its weights are loaded or initialised.",
			"it is a meta tensor, which has a shape and no data")
	case "torch._utils._rebuild_qtensor":
		return refused(first, pickle.Arg(args, 2), "quantized", "Call .dequantize() on it in PyTorch and save again, or select another part of the file.",
			"it is a quantized tensor, and safetensors has no place for its scale and zero point")
	case "torch._utils._rebuild_sparse_tensor", "torch._utils._rebuild_sparse_csr_tensor":
		values, shape := second.At(1), second.At(2) // COO: indices, values, size. The others have two index tensors.
		if shape.Kind() == tree.Tensor {
			values, shape = shape, second.At(3)
		}
		return refused(values, shape, "sparse", "Call .to_dense() on it in PyTorch and save again, or select another part of the file.",
			"it is a sparse tensor, and safetensors holds only dense ones")
	case "torch._utils._rebuild_nested_tensor":
		return refused(first, tree.Node{}, "nested", "Call .to_padded_tensor() on it in PyTorch and save again.",
			"it is a nested tensor, and safetensors holds only rectangular ones")
	}
	// As a mere object it would not be listed, and a model would lose it without a word.
	if storageOf(first) != nil {
		return refused(first, pickle.Arg(args, 2), "unknown-tensor", "Move it to the CPU as an ordinary tensor in PyTorch, and save again.",
			"it is made from its storage by "+class+", which depickle does not know")
	}
	return nil
}

// refused returns an unreadable tensor whose dtype is that of a global, a storage or a tensor.
func refused(typed, size tree.Node, code, fix, cause string) *tensor.Tensor {
	dtype, known := DType(typed)
	if ref := storageOf(typed); ref != nil {
		dtype = ref.dtype
	} else if t := typed.Tensor(); t != nil {
		dtype = t.DType()
	} else if !known {
		dtype = tensor.U8
	}
	return tensor.Unreadable(dtype, tree.Dims(size), diag.Errorf(code, fix, "%s", cause))
}

var numpyTypes = map[string]tensor.DType{
	"b1": tensor.Bool, "i1": tensor.I8, "i2": tensor.I16, "i4": tensor.I32, "i8": tensor.I64,
	"u1": tensor.U8, "u2": tensor.U16, "u4": tensor.U32, "u8": tensor.U64,
	"f2": tensor.F16, "f4": tensor.F32, "f8": tensor.F64, "c8": tensor.C64, "c16": tensor.C128,
}

// isNumPy matches a member of numpy.core, which NumPy 2 calls numpy._core.
func isNumPy(class, member string) bool {
	rest, ok := strings.CutSuffix(class, member)
	return ok && (rest == "numpy.core." || rest == "numpy._core.")
}

func callNumPy(class string, args []tree.Node) tree.Node {
	first, second := pickle.Arg(args, 0), pickle.Arg(args, 1)
	switch {
	case isNumPy(class, "multiarray.scalar"):
		return scalar(array(tree.Sequence(tree.Tuple), first, tree.Node{}, second))
	case isNumPy(class, "numeric._frombuffer"):
		order, _ := pickle.Arg(args, 3).Text()
		t := array(pickle.Arg(args, 2), second, tree.Of(order == "F"), first)
		if axes := tree.Dims(pickle.Arg(args, 4)); axes != nil && t != nil {
			t = permutedArray(t.Shape(), axes, second, first)
		}
		if t != nil {
			return tree.Of(t)
		}
	}
	return tree.Node{}
}

// array returns a NumPy array as a tensor, or nil if it holds text, dates or objects.
func array(size, dtype, fortran, data tree.Node) *tensor.Tensor {
	shape := tree.Dims(size)
	if shape == nil {
		return nil
	}
	var strides []int64
	if columnMajor, _ := fortran.Bool(); columnMajor {
		step := int64(1)
		for _, n := range shape {
			strides, step = append(strides, step), step*n
		}
	}
	return arrayView(shape, strides, dtype, data)
}

// permutedArray is protocol 5's form of an array that is row-major only after its axes are reordered.
func permutedArray(stored tensor.Shape, axes []int64, dtype, data tree.Node) *tensor.Tensor {
	shape, strides := make(tensor.Shape, len(axes)), make([]int64, len(axes))
	for i, axis := range axes {
		if len(axes) != len(stored) || axis < 0 || axis >= int64(len(axes)) {
			return nil
		}
		shape[i], strides[i] = stored[axis], stored[axis+1:].Elements()
	}
	return arrayView(shape, strides, dtype, data)
}

func arrayView(shape tensor.Shape, strides []int64, dtype, data tree.Node) *tensor.Tensor {
	description := tree.Unwrap(dtype)
	raw, isBytes := data.Text()
	if dtype.Class() != "numpy.dtype" || !isBytes {
		return nil
	}
	code, _ := pickle.Arg(description.Args, 0).Text()
	elements, ok := numpyTypes[code]
	if !ok {
		return nil
	}
	t := tensor.View(elements, shape, tensor.FileStorage(strings.NewReader(raw), 0, int64(len(raw))), 0, strides)
	if t.Err() == nil && t.Size() != int64(len(raw)) {
		return tensor.Unreadable(elements, shape, errMalformed)
	}
	if order, _ := description.State.At(1).Text(); order == ">" {
		return swapBytes(t)
	}
	return t
}

// scalar returns a NumPy scalar as the Python number that it stands for.
func scalar(t *tensor.Tensor) tree.Node {
	if t == nil || isComplex(t.DType()) {
		return tree.Node{}
	}
	data, err := t.Head(context.Background(), t.Size())
	var value [1]float64
	switch dtype := t.DType(); {
	case err != nil || !dtype.Decode(value[:], data):
		return tree.Node{}
	case dtype.IsFloat():
		return tree.Of(value[0])
	case dtype == tensor.Bool:
		return tree.Of(value[0] != 0)
	case dtype == tensor.U64 && le.Uint64(data) > math.MaxInt64:
		return tree.Of(new(big.Int).SetUint64(le.Uint64(data)))
	case dtype.Bits() == 64:
		return tree.Of(int64(le.Uint64(data)))
	}
	return tree.Of(int64(value[0]))
}

// fromNumPy is how tensors on XLA and similar devices were saved.
func fromNumPy(array, dtype tree.Node) tree.Node {
	t := array.Tensor()
	if want, ok := DType(dtype); t != nil && ok && (want == t.DType() || want == tensor.BF16) {
		return tree.Of(t.Cast(want))
	}
	return tree.Node{}
}
