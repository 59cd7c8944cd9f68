"""What PyTorch's functions and layers do to shapes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from formulas import ABSENT, OPAQUE, UNKNOWN, Formula, Instance, Tensor, choose, compute, formula, is_op, negate
from torch import nn

FILLED = {"empty", "zeros", "ones", "rand", "randn", "Tensor", "FloatTensor"}
RESHAPED = {"view", "reshape", "new_zeros", "new_ones"}
SHAPE_KEEPING = set(
    "abs as_tensor bool clamp clip clone contiguous copy_ cos cpu detach double empty_like exp expm1 fill_ float from_numpy full_like "
    "log log10 long normal_ ones_like rand_like randn_like requires_grad_ sigmoid sin softplus sqrt tanh tensor to tril triu type "
    "type_as uniform_ zero_ zeros_like".split()
)


def is_list(value: Any) -> Any:
    if type(value) is not Formula:
        return isinstance(value, list | tuple)
    return value.op in ("for", "join", "range", "slice") or (UNKNOWN if value is UNKNOWN else formula("is", value, "list"))


def sizes(args: list[Any]) -> Any:
    """Read sizes that are given one by one, or as a list. A shape may hold lists, which count as their items."""
    if len(args) != 1 or type(args[0]) in (list, tuple):
        return list(args[0] if len(args) == 1 else args)
    if is_op(args[0], "*args"):
        return args[0].args[0]
    return args[0].shape if type(args[0]) is Tensor else args


def broadcast(*values: Any) -> Tensor:
    shapes = [value.shape for value in values if type(value) is Tensor]
    if len(shapes) == 1 or any(type(shape) is not list for shape in shapes):
        return Tensor(shapes[0] if len(shapes) == 1 else UNKNOWN)
    padded = [[1] * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]
    return Tensor([b if a == 1 else a for a, b in zip(*padded, strict=True)])


def product(shape: list[Any]) -> Any:
    return reduce(lambda a, b: compute("*", a, b), shape, 1)


def shape_of(value: Any) -> Any:
    if type(value) is Tensor:
        return value.shape
    if is_op(value, "if") and value.has_objects:
        return shape_of(next(side for side in value.args[1:] if side is not None))
    if type(value) in (list, tuple) and value:
        return compute("+", [len(value)], shape_of(value[0]))
    return choose(is_list(value), [compute("len", value)], [])


def indexed(tensor: Tensor, index: Any) -> Tensor:
    """Follow an index that only adds axes."""
    index = index if type(index) is tuple else (index,)
    if type(tensor.shape) is not list or any(part not in (None, slice(None)) for part in index):
        return Tensor(UNKNOWN)
    axes = iter(tensor.shape)
    return Tensor([1 if part is None else next(axes, UNKNOWN) for part in index] + list(axes))


def result_shape(name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Return the shape that a function of torch, or a method of its first argument, gives."""
    if name in FILLED or name in ("full", "normal"):
        return sizes([keywords["size"]] if "size" in keywords else args[:1] if name == "full" else args)
    if name == "arange":
        start, end, step = [0, keywords.get("end", *args), 1] if len(args) < 2 else [*args, keywords.get("step", 1)][:3]
        span = compute("-", end, start)
        return [span if step == 1 else compute("ceil", compute("/", span, step))]
    if name in ("linspace", "logspace"):
        return [keywords.get("steps", args[-1])]
    if name == "eye":
        return [args[0], args[-1]]
    if name == "cat" and not args[1:] and not keywords:
        shapes = [shape_of(part) for part in args[0]]
        return [compute("sum", [compute("at", shape, 0) for shape in shapes]), *shapes[0][1:]]
    shape = shape_of(args[0])
    if name in SHAPE_KEEPING:
        return shape
    given = sizes(args[1:])
    if type(shape) is not list or type(given) is not list:
        return given if name in RESHAPED and type(given) is list and -1 not in given else UNKNOWN
    padded = [1] * (len(given) - len(shape)) + shape
    match name:
        case _ if name in RESHAPED:
            return [compute("//", product(shape), product([n for n in given if n != -1])) if n == -1 else n for n in given]
        case "expand":
            return [old if new == -1 else new for old, new in zip(padded, given, strict=True)]
        case "repeat":
            return [compute("*", old, new) for old, new in zip(padded, given, strict=True)]
        case "unsqueeze":
            axis = (given[0] if given else keywords["dim"]) % (len(shape) + 1)
            return [*shape[:axis], 1, *shape[axis:]]
        case "t":
            return shape[::-1]
    return UNKNOWN


def apply(name: str, args: list[Any], keywords: Any) -> Any:
    if name == "size":
        return compute("at", args[0].shape, args[1]) if args[1:] else args[0].shape
    if name in ("item", "tolist"):
        return UNKNOWN
    try:
        return Tensor(result_shape(name, args, keywords))
    except (IndexError, TypeError, ValueError):
        return Tensor(UNKNOWN)


def repeated(size: Any, axes: int) -> Any:
    return choose(is_list(size), size, [size] * axes)


def weigh(layer: Instance, weight: Any, bias: Any, has_bias: Any, has_weight: Any = True) -> None:
    layer.fields["weight"] = choose(has_weight, Tensor(weight, "parameter", layer.loops), None)
    layer.fields["bias"] = choose(has_weight, choose(has_bias, Tensor(bias, "parameter", layer.loops), None), None)


def linear(layer: Instance, in_features: Any, out_features: Any, bias: Any = True, *_: Any, **__: Any) -> None:
    layer.fields.update(in_features=in_features, out_features=out_features)
    weigh(layer, [out_features, in_features], [out_features], bias)


def embedding(layer: Instance, num_embeddings: Any, embedding_dim: Any, padding_idx: Any = None, *_: Any, **__: Any) -> None:
    layer.fields.update(num_embeddings=num_embeddings, embedding_dim=embedding_dim, padding_idx=padding_idx)
    weigh(layer, [num_embeddings, embedding_dim], None, False)
    if is_op(padding_idx, "at") and padding_idx.args[1] == "pad_token_id":
        layer.fields["!"] = [choose(negate(compute("<", padding_idx, num_embeddings)), "pad_token_id vocab_size", None)]


def layer_norm(
    layer: Instance, normalized_shape: Any, eps: Any = 0, elementwise_affine: Any = True, bias: Any = True, *_: Any, **__: Any
) -> None:
    shape = sizes([normalized_shape])
    weigh(layer, shape, shape, bias if not issubclass(layer.cls, nn.RMSNorm) else False, elementwise_affine)


def lstm(layer: Instance, input_size: Any, hidden_size: Any, num_layers: Any = 1, *, batch_first: Any = False, dropout: Any = 0) -> None:
    level, gates = len(layer.loops), compute("*", 4, hidden_size)
    number = formula("item", level)
    inputs = choose(compute("==", number, 0), input_size, hidden_size)
    shapes = {"weight_ih_l": [gates, inputs], "weight_hh_l": [gates, hidden_size], "bias_ih_l": [gates], "bias_hh_l": [gates]}
    pairs = [
        [compute("+", name, compute("str", number)), Tensor(shape, "parameter", (*layer.loops, number))] for name, shape in shapes.items()
    ]
    layer.fields["{}"] = formula("join", level, compute("range", num_layers), pairs)


def convolution(axes: int, is_transposed: bool) -> Callable[..., None]:
    later = ["stride", "padding", *(["output_padding", "groups", "bias"] if is_transposed else ["dilation", "groups", "bias"])]

    def build(layer: Instance, in_channels: Any, out_channels: Any, kernel_size: Any, *args: Any, **keywords: Any) -> None:
        given = {"stride": 1, "dilation": 1, "groups": 1, "bias": True} | dict(zip(later, args, strict=False)) | keywords
        kernel = repeated(kernel_size, axes)
        rows, columns = (in_channels, out_channels) if is_transposed else (out_channels, in_channels)
        layer.fields.update(in_channels=in_channels, out_channels=out_channels, kernel_size=kernel, groups=given["groups"])
        layer.fields.update({name: repeated(given[name], axes) for name in ("stride", "dilation")})
        weigh(layer, [rows, compute("//", columns, given["groups"]), *sizes([kernel])], [out_channels], given["bias"])

    return build


def weight_norm(layer: Any, name: str = "weight", dim: Any = 0) -> dict[str, Any]:
    """Return the fields that replace a layer's weight."""
    shape = layer.fields[name].shape
    axes = next(axes for axes, kind in [(4, nn.Conv2d), (2, nn.Linear), (3, nn.Module)] if issubclass(layer.cls, kind))
    norms = [compute("at", shape, axis) if axis == dim else 1 for axis in range(axes)]
    originals = {f"original{i}": Tensor(size, "parameter", layer.loops) for i, size in enumerate([norms, shape])}
    return {name: ABSENT, "parametrizations": Instance(nn.Module, layer.loops, {name: Instance(nn.Module, layer.loops, originals)})}


def unknown(layer: Instance, *_: Any, **__: Any) -> None:
    layer.fields["weight"] = OPAQUE


def nothing(*_: Any, **__: Any) -> None:
    return None


# These stand in for a layer's __init__. Other layers are run from their source.
LAYERS: dict[Any, Callable[..., None]] = {
    nn.Module.__init__: nothing,
    nn.Dropout.__init__: nothing,
    nn.LSTM.__init__: lstm,
    nn.GRU.__init__: unknown,
    nn.Linear.__init__: linear,
    nn.Embedding.__init__: embedding,
    nn.LayerNorm.__init__: layer_norm,
    nn.RMSNorm.__init__: layer_norm,
    **{getattr(nn, f"Conv{axes}d").__init__: convolution(axes, False) for axes in (1, 2, 3)},
    **{getattr(nn, f"ConvTranspose{axes}d").__init__: convolution(axes, True) for axes in (1, 2, 3)},
}
WEIGHT_NORMS = [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm]
