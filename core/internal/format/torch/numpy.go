package torch

import (
	"context"
	"encoding/binary"
	"math"
	"math/big"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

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
		if axes, permuted := dimensions(pickle.Arg(args, 4)); permuted && t != nil {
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
	shape, ok := dimensions(size)
	if !ok {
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
	var node tree.Node
	_ = tensor.Stream(context.Background(), 1, func(_ int64, chunks [][]byte) error {
		var value [1]float64
		t.DType().Decode(value[:], chunks[0])
		switch dtype := t.DType(); {
		case dtype.IsFloat():
			node = tree.Of(value[0])
		case dtype == tensor.U64 && binary.LittleEndian.Uint64(chunks[0]) > math.MaxInt64:
			node = tree.Of(new(big.Int).SetUint64(binary.LittleEndian.Uint64(chunks[0])))
		case dtype == tensor.Bool:
			node = tree.Of(value[0] != 0)
		case dtype.Bits() == 64:
			node = tree.Of(int64(binary.LittleEndian.Uint64(chunks[0])))
		default:
			node = tree.Of(int64(value[0]))
		}
		return nil
	}, t)
	return node
}

// fromNumPy is how tensors on XLA and similar devices were saved.
func fromNumPy(array, dtype tree.Node) tree.Node {
	t := array.Tensor()
	if want, ok := DType(dtype); t != nil && ok && (want == t.DType() || want == tensor.BF16) {
		return tree.Of(t.Cast(want))
	}
	return tree.Node{}
}
