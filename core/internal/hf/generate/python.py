"""What attributes, calls and Python's built-ins mean for formulas, tensors and modules."""

import collections
import copy
import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy
import pytorch
import torch
from formulas import (
    ABSENT,
    OPAQUE,
    UNKNOWN,
    Formula,
    Instance,
    Tensor,
    choose,
    compute,
    formula,
    get,
    has,
    has_objects,
    is_known,
    is_op,
    negate,
    put,
    walk,
)
from interpreter import Function, Interpreter, Method, source_of
from torch import nn

LISTS = (nn.ModuleList, nn.Sequential, nn.ParameterList)
DICTS = (nn.ModuleDict, nn.ParameterDict)
KINDS: dict[type, str] = {list: "list", tuple: "list", Iterable: "list", collections.abc.Sequence: "list", dict: "dict", Mapping: "dict"}
KINDS |= {int: "int", float: "float", str: "str", bool: "bool"}
SHARED_OPERATIONS = {int: "int", round: "round", str: "str", sum: "sum", math.ceil: "ceil", math.log2: "log2"}
# None of these changes which tensors a module has.
IGNORED_METHODS = {"apply", "reset_parameters", "_reset_parameters", "_init_weights", "_init_flat_weights", "flatten_parameters"}


class Super(Method):
    """super(), with the class as its function."""


def data(value: Any) -> Any:
    """Make a library's constant a value."""
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if type(value) is range:
        return list(value)
    return Tensor(list(value.shape)) if isinstance(value, torch.Tensor) else value


def may_register(value: Any) -> bool:
    """Report whether a value may become part of a state dict, as the attribute of a module."""
    if is_op(value, "if"):
        return any(map(may_register, value.args[1:]))
    if is_op(value, "at", "with") and value.has_objects:
        return not str(value.args[1]).startswith("_") and any(may_register(part) for part in walk(value.args[0]) if not is_op(part, "at"))
    if type(value) is Tensor:
        return bool(value.kind)
    return is_op(value, "model", "activation", "opaque") or type(value) is Instance and issubclass(value.cls, nn.Module)


class Python(Interpreter):
    """A container's numbered children are the field "[]", and children with computed names the pairs in "{}"."""

    def __init__(self) -> None:
        super().__init__()
        self.stubs: dict[Any, Callable[..., Any]] = {
            **pytorch.LAYERS,
            **{function: functools.partial(self.operate, op) for function, op in SHARED_OPERATIONS.items()},
            **dict.fromkeys([list, tuple, iter], lambda items=(): self.items_of(items)),
            **dict.fromkeys([dict, collections.OrderedDict], self.make_dict),
            **dict.fromkeys([copy.deepcopy, copy.copy], lambda value: self.clone(value, {})),
            **dict.fromkeys([kind.__init__ for kind in LISTS + DICTS], self.fill),
            **dict.fromkeys([kind.append for kind in LISTS], lambda holder, item: self.extend(holder, [item])),
            **dict.fromkeys([kind.extend for kind in LISTS] + [kind.update for kind in DICTS], self.extend),
            **dict.fromkeys([kind.__setitem__ for kind in DICTS] + [nn.Module.register_parameter, setattr], self.set_attribute),
            **dict.fromkeys([kind.__setitem__ for kind in LISTS], lambda own, *pair: self.write(own, "[]", put(own.fields["[]"], *pair))),
            **dict.fromkeys([nn.ModuleList.insert, nn.Sequential.insert], self.insert),
            **dict.fromkeys(pytorch.WEIGHT_NORMS, self.weight_norm),
            **dict.fromkeys([nn.Module.to, nn.Module.eval, nn.Module.float, nn.Module.requires_grad_], lambda same, *_, **__: same),
            nn.Module.add_module: lambda holder, name, module: self.set_attribute(holder, name, module),
            nn.Module.register_buffer: lambda holder, name, *a, **k: self.set_attribute(holder, name, self.buffer(*a, **k)),
            nn.Buffer: self.buffer,
            nn.Parameter: lambda data, requires_grad=True: self.stored(data, "parameter" if requires_grad else "buffer"),
            super: Super,
            getattr: self.attribute,
            hasattr: self.has_attribute,
            isinstance: self.is_instance,
            type: lambda value: value.cls if type(value) is Instance else type(value) if is_known(value) else UNKNOWN,
            len: lambda items: compute("len", self.items_of(items)),
            range: lambda *bounds: compute("range", *bounds),
            reversed: lambda items: compute("slice", self.items_of(items), None, None, -1),
            enumerate: lambda items, start=0: self.zipped(items, start=start),
            zip: lambda *lists, strict=False: self.zipped(*lists),
            map: lambda function, items: self.over(self.items_of(items), lambda item: self.call(function, [item], {})),
            any: lambda items: compute("<", 0, self.count(items, self.truth)),
            all: lambda items: compute("==", self.count(items, lambda item: negate(self.truth(item))), 0),
            min: lambda *args: compute("min", list(args) if args[1:] else args[0]),
            max: lambda *args: compute("max", list(args) if args[1:] else args[0]),
            set: lambda items=(): compute("set", self.items_of(items)),
            sorted: lambda items: items if is_op(items, "set") else sorted(items) if is_known(items) else UNKNOWN,
            nn.Module.get_submodule: lambda *_: UNKNOWN,
            bool: lambda value: negate(negate(self.truth(value))),
            float: lambda value: float(value) if is_known(value) else value,
            pow: lambda a, b: compute("**", a, b),
            math.pow: lambda a, b: compute("**", a, b),
            math.sqrt: lambda a: compute("**", a, 0.5),
            math.floor: lambda a: compute("-", 0, compute("ceil", compute("-", 0, a))),
            math.prod: self.product,
            numpy.prod: self.product,
            functools.partial: lambda function, *args, **keywords: functools.partial(print, function, *args, **keywords),
            print: pytorch.nothing,
        }

    def product(self, items: Any) -> Any:
        if type(items) in (list, tuple):
            return pytorch.product(items)
        level = len(self.loops)
        return get(formula("fold", level, items, {"": 1}, {"": compute("*", get(formula("state", level), ""), formula("item", level))}), "")

    def count(self, items: Any, test: Callable[[Any], Any]) -> Any:
        return compute("sum", self.over(self.items_of(items), lambda item: choose(test(item), 1, 0)))

    def zipped(self, *sources: Any, start: Any = None) -> Any:
        """zip, or with a start, enumerate."""
        lists = [self.items_of(source) for source in sources]
        # Some lists only hold what a tensor computed, such as rates of dropout. Those are as long as the others.
        known = [items for items in lists if items is not UNKNOWN]
        lists = [self.over(known[0], lambda _: UNKNOWN) if items is UNKNOWN and known else items for items in lists]
        lengths = [compute("len", items) for items in lists]
        places = compute("range", compute("min", lengths) if lengths[1:] else lengths[0])

        def row(i: Any) -> tuple[Any, ...]:
            return *([] if start is None else [compute("+", i, start)]), *(self.operate("at", items, i) for items in lists)

        if type(places) is list:
            return [row(i) for i in places]
        return UNKNOWN if places is UNKNOWN else formula("rows", start, *lists)

    def items_of(self, value: Any) -> Any:
        value = self.settle(value)
        if type(value) is Instance:
            return value.fields.get("[]", UNKNOWN)
        if type(value) is Formula:
            return UNKNOWN if value is OPAQUE or value is ABSENT else value
        return list(data(value)) if isinstance(value, Iterable) else UNKNOWN

    def make_dict(self, pairs: Any = (), **keywords: Any) -> Any:
        if type(pairs) in (list, tuple):
            pairs = functools.reduce(lambda made, pair: put(made, compute("at", pair, 0), compute("at", pair, 1)), pairs, {})
        elif is_op(pairs, "for", "join", "rows", "+"):
            pairs = formula("pairs", pairs)
        return self.mutate(pairs, "update", [], keywords)[0]

    def mutate(self, holder: Any, method: str, args: list[Any], keywords: Any) -> tuple[Any, Any]:
        match method:
            case "append":
                return compute("+", holder, args), None
            case "extend":
                return compute("+", holder, self.items_of(args[0])), None
            case "insert":
                ends = compute("slice", holder, None, args[0], None), compute("slice", holder, args[0], None, None)
                return compute("+", compute("+", ends[0], args[1:]), ends[1]), None
            case "reverse":
                return compute("slice", holder, None, None, -1), None
            case "setdefault":
                return put(holder, args[0], get(holder, *args)), get(holder, *args)
            case "pop" if not args or type(args[0]) is int:
                return UNKNOWN, UNKNOWN
            case "pop":
                return put(holder, args[0], ABSENT), get(holder, *args)
        other = args[0] if args else keywords
        if isinstance(other, dict):
            return functools.reduce(lambda made, pair: put(made, *pair), other.items(), holder), None
        if type(holder) is dict and is_op(other, "with"):
            return functools.reduce(lambda made, pair: put(made, pair[0], get(other, *pair)), holder.items(), other), None
        return other if holder == {} else formula("merge", holder, other), None

    def operate(self, op: str, *args: Any) -> Any:
        first, *others = args
        if op in ("at", "slice") and is_op(first, "if") and first.has_objects:
            return self.each(first, lambda one: self.operate(op, one, *others))
        if type(first) is Instance:
            if op == "+":
                return self.extend(first, others[0])
            return self.attribute(first, others[0]) if issubclass(first.cls, DICTS) else self.operate(op, self.items_of(first), *others)
        if op in ("at", "slice") and type(first) is Tensor:
            return pytorch.indexed(first, others[0]) if op == "at" else Tensor(UNKNOWN)
        if op != "at" and Tensor in map(type, args):
            return pytorch.broadcast(*args)
        if op == "at" and isinstance(first, dict) and type(others[0]) is Formula and has_objects(dict(first)):
            return functools.reduce(lambda rest, key: choose(compute("==", others[0], key), first[key], rest), reversed(first), OPAQUE)
        if op == "at" and is_op(first, "with"):
            return get(first, others[0])
        return compute(op, *args)

    def fill(self, holder: Instance, *args: Any, **keywords: Any) -> None:
        args = (*args, *keywords.values())
        if issubclass(holder.cls, nn.Sequential) and not (len(args) == 1 and (type(args[0]) is dict or is_op(args[0], "pairs", "*args"))):
            args = (list(args),)
        self.write(holder, "[]", [])
        if args and args[0] is not None:
            self.extend(holder, args[0].args[0] if is_op(args[0], "*args") else args[0])

    def extend(self, holder: Instance, items: Any) -> Instance:
        if issubclass(holder.cls, DICTS) and type(items) is list:
            items = self.make_dict(items)
        if type(items) is dict:
            for name, item in items.items():
                self.set_attribute(holder, name, item)
        elif issubclass(holder.cls, DICTS) or is_op(items, "pairs"):
            self.write(holder, "{}", compute("+", holder.fields.get("{}", []), formula("items", items)))
        else:
            self.write(holder, "[]", compute("+", holder.fields.get("[]", []), self.items_of(items)))
        return holder

    def insert(self, holder: Instance, index: Any, item: Any) -> None:
        self.write(holder, "[]", self.mutate(holder.fields["[]"], "insert", [index, item], {})[0])

    def stored(self, tensor: Any, kind: str) -> Any:
        return self.each(tensor, lambda one: one and Tensor(one.shape if type(one) is Tensor else UNKNOWN, kind, self.loops))

    def buffer(self, tensor: Any = None, persistent: Any = True) -> Any:
        return choose(self.truth(persistent), self.stored(tensor, "buffer"), self.stored(tensor, ""))

    def weight_norm(self, layer: Any, *args: Any, **keywords: Any) -> Any:
        def replace(one: Instance) -> Instance:
            for name, value in pytorch.weight_norm(one, *args, **keywords).items():
                self.write(one, name, value)
            return one

        return self.each(layer, replace)

    def clone(self, value: Any, done: dict[int, Any]) -> Any:
        if not has_objects(value) or id(value) in done:
            return done.get(id(value), value)
        made = value
        if type(value) is Instance:
            made = done[id(value)] = Instance(value.cls, self.loops)
            made.fields.update(self.clone(value.fields, done))
        elif type(value) is Tensor:
            made = done[id(value)] = Tensor(value.shape, value.kind, self.loops)
        elif type(value) is Formula:
            made = formula(value.op, *self.clone(value.args, done))
        elif type(value) is dict:
            made = {key: self.clone(item, done) for key, item in value.items()}
        elif type(value) in (list, tuple):
            made = type(value)(self.clone(item, done) for item in value)
        return made

    def is_instance(self, value: Any, kinds: Any) -> Any:
        kinds = kinds.__args__ if isinstance(kinds, types.UnionType) else kinds
        if type(kinds) in (tuple, list):
            tests = dict.fromkeys(self.is_instance(value, kind) for kind in kinds)
            return functools.reduce(lambda a, b: choose(a, True, b), tests)
        value = self.settle(value)
        if is_op(value, "if") and value.has_objects:
            return self.each(value, lambda one: self.is_instance(one, kinds))
        if value is UNKNOWN or value is OPAQUE or not isinstance(kinds, type):
            return UNKNOWN
        if type(value) is Formula:
            return self.is_kind(value, kinds)
        return issubclass(value.cls if type(value) is Instance else torch.Tensor if type(value) is Tensor else type(value), kinds)

    def is_kind(self, value: Formula, kind: type) -> Any:
        return formula("is", value, KINDS[kind]) if kind in KINDS else False

    def has_attribute(self, holder: Any, name: Any) -> Any:
        def test(one: Any) -> Any:
            if type(one) is Formula:
                return self.is_instance(one, list) if name in ("__iter__", "__len__") else has(one, name)
            return negate(compute("==", self.attribute(one, name, ABSENT), ABSENT))

        return self.each(holder, test)

    def attribute(self, holder: Any, name: Any, default: Any = UNKNOWN) -> Any:
        if is_op(holder, "if") and holder.has_objects:
            return self.each(holder, lambda one: self.attribute(one, name, default))
        if type(holder) is Formula:
            return OPAQUE if holder is OPAQUE else get(holder, name, default)
        if type(name) is not str:
            return OPAQUE
        if type(holder) is Tensor:
            return {"shape": holder.shape, "data": holder}.get(name, default)
        if type(holder) is Super:
            order = getattr(holder.receiver, "cls", object).__mro__
            return self.inherited(holder.receiver, order[order.index(holder.function) + 1 :], name, default)
        if type(holder) is not Instance:
            found = getattr(holder, name, default)
            return Method(found.__func__, found.__self__) if inspect.ismethod(found) else data(found)
        own = self.settle(holder.fields.get(name, ABSENT))
        if own is ABSENT:
            return holder.cls if name == "__class__" else self.inherited(holder, holder.cls.__mro__, name, default)
        if is_op(own, "if") and ABSENT in own.args[1:] and default is not ABSENT:
            inherited = self.inherited(holder, holder.cls.__mro__, name, default)
            sides = [inherited if side is ABSENT else side for side in own.args[1:]]
            return choose(own.args[0], *sides) if inherited is not UNKNOWN else next(side for side in own.args[1:] if side is not ABSENT)
        return own

    def inherited(self, holder: Instance, classes: tuple[type, ...], name: str, default: Any) -> Any:
        found = next((vars(cls)[name] for cls in classes if name in vars(cls)), default)
        if isinstance(found, property | functools.cached_property):
            return self.call(getattr(found, "fget", None) or found.func, [holder], {})  # type: ignore[union-attr]
        if isinstance(found, staticmethod):
            return found.__func__
        if isinstance(found, classmethod):
            return Method(found.__func__, holder.cls)
        return Method(found, holder) if inspect.isfunction(found) else data(found)

    def set_attribute(self, holder: Any, name: Any, value: Any) -> Any:
        if is_op(holder, "if") and holder.has_objects:
            return self.each(holder, lambda one: self.set_attribute(one, name, value))
        if type(holder) is Formula:
            is_module = holder.has_objects and not (holder.op == "at" and value is None)
            return holder if is_module else put(holder, name, value)
        if type(holder) is Instance and type(name) is not str:
            if may_register(value):
                self.write(holder, "{}", compute("+", holder.fields.get("{}", []), [[name, value]]))
        elif type(holder) is Instance:
            old = holder.fields.get(name)
            is_registered = type(old) is Tensor and type(value) is Tensor and not value.kind
            self.write(holder, name, Tensor(value.shape, old.kind, old.loops) if is_registered else value)  # type: ignore[union-attr]
        return holder

    def call_method(self, holder: Any, name: str, args: list[Any], keywords: Any) -> Any:
        if name in IGNORED_METHODS:
            return holder
        if type(holder) is Tensor:
            return pytorch.apply(name, [holder, *args], keywords)
        if type(holder) not in (Formula, dict, list, tuple):
            return self.call(self.attribute(holder, name), args, keywords)
        match name:
            case "get":
                return (
                    self.operate("at", holder, args[0])
                    if has_objects(holder) and not is_known(args[0])
                    else get(holder, *[*args, None][:2])
                )
            case "items" | "keys" | "values" if type(holder) is dict:
                return list(getattr(holder, name)())
            case "items" if holder is not UNKNOWN:
                return formula("items", holder)
            case "keys" | "copy":
                return holder
            case "lower" | "split" | "strip" | "index":
                return compute(name, holder, *args)
            case "count":
                return self.count(holder, lambda item: compute("==", item, args[0]))
            case "startswith":
                return compute("==", compute("slice", holder, None, compute("len", args[0]), None), args[0])
        return OPAQUE if holder is OPAQUE else UNKNOWN

    def construct(self, cls: type, args: list[Any], keywords: Any) -> Any:
        made, outer = Instance(cls, self.loops, {"{}": []}), self.refusals
        self.refusals = []
        try:
            self.call(self.attribute(made, "__init__"), args, keywords)
        finally:
            made.fields["!"], self.refusals = made.fields.get("!", []) + self.refusals, outer
        return made

    def call(self, function: Any, args: list[Any], keywords: Any) -> Any:
        if type(function) is Formula:
            return (
                self.each(function, lambda one: self.call(one, args, keywords)) if function.op == "if" and function.has_objects else OPAQUE
            )
        if type(function) is Function:
            return self.invoke(function, args, keywords)
        if type(function) is Method and type(function.function) is str:
            return self.call_method(function.receiver, function.function, args, keywords)
        if type(function) is Method:
            return self.call(function.function, [function.receiver, *args], keywords)
        if type(function) is functools.partial and function.func is print:
            return self.call(function.args[0], [*function.args[1:], *args], self.mutate(keywords, "update", [function.keywords], {})[0])
        if not callable(function):
            return UNKNOWN
        if stub := self.stubs.get(function) or self.stubs.get(inspect.unwrap(function)):
            try:
                return stub(*args, **keywords) if type(keywords) is dict else stub(*args, **{"**": keywords})
            except (AttributeError, IndexError, KeyError, TypeError):
                if getattr(function, "__name__", "") in ("__init__", "weight_norm") and type(args[0]) is Instance:
                    self.write(args[0], "weight", OPAQUE)
                return OPAQUE
        return self.call_library(function, args, keywords)

    def call_library(self, function: Any, args: list[Any], keywords: Any) -> Any:
        home = getattr(function, "__module__", None) or ""
        if isinstance(function, type) and issubclass(function, nn.Module):
            return self.construct(function, args, keywords)
        is_readable = home.startswith(("transformers.", "torch.nn.modules.")) and not re.match(r"transformers\.utils\.(?!backbone)", home)
        if is_readable and inspect.isfunction(inner := inspect.unwrap(function)) and (source := source_of(inner)):
            return self.invoke(source, args, keywords)
        if home.startswith("torch"):
            name = function.__name__
            return UNKNOWN if name in ("is_available", "get_default_dtype", "finfo", "device") else pytorch.apply(name, args, keywords)
        # Only what has no effect is really called.
        if home in ("", "builtins", "math", "numpy", "re", "itertools", "transformers.utils.import_utils") and is_known([args, keywords]):
            try:
                result = function(*args, **keywords)
            except Exception:
                return UNKNOWN
            return result.tolist() if hasattr(result, "tolist") else data(result)
        return UNKNOWN
