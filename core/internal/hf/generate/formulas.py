"""Formulas over a config, and the values that stand in for tensors and modules.

A value is plain Python data where it is known, and a Formula where it depends on config.json.
formula.go evaluates the same operations.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

clock = count()


@dataclass(eq=False, slots=True)
class Formula:
    """Equal formulas are one object, so `is` compares them."""

    op: str
    args: tuple[Any, ...]
    has_objects: bool


@dataclass(eq=False)
class Tensor:
    shape: Any
    kind: str = ""  # "parameter" or "buffer" if a state dict holds it
    loops: tuple[Formula, ...] = ()  # the items of the loops that made it


@dataclass(eq=False)
class Instance:
    """A module or a config."""

    cls: Any
    loops: tuple[Formula, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    born: int = field(default_factory=lambda: next(clock))


interned: dict[Any, Formula] = {}
PLAIN = (int, float, str, bool, type(None))


def identity(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN:
        return kind, value
    if kind in (list, tuple):
        return "list", *map(identity, value)
    if kind is dict:
        return "dict", *((identity(key), identity(item)) for key, item in value.items())
    return id(value)


def same(a: Any, b: Any) -> bool:
    return a is b or identity(a) == identity(b)


def parts(value: Any) -> Any:
    if type(value) is dict:
        return value.values()
    return value if type(value) in (list, tuple) else value.args if type(value) is Formula else ()


def has_objects(value: Any) -> bool:
    if type(value) is Formula:
        return value.has_objects
    return any(map(has_objects, parts(value))) if type(value) in (list, tuple, dict) else type(value) not in PLAIN


def is_known(value: Any) -> bool:
    return type(value) not in (Formula, Tensor, Instance) and all(map(is_known, parts(value)))


def formula(op: str, *args: Any) -> Formula:
    key = op, *map(identity, args)
    if key not in interned:
        is_data = op in PREDICATES or op == "at" and args[1] == "channels"
        interned[key] = Formula(op, args, op in ("model", "activation", "opaque") or not is_data and any(map(has_objects, args)))
    return interned[key]


def is_op(value: Any, *ops: str) -> bool:
    return type(value) is Formula and value.op in ops


def walk(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield a value and all that it is made of."""
    seen = set() if seen is None else seen
    if type(value) not in PLAIN and id(value) not in seen:
        seen.add(id(value))
        yield value
        for part in value.fields.values() if type(value) is Instance else [value.shape] if type(value) is Tensor else parts(value):
            yield from walk(part, seen)


PREDICATES = {"==", "<", "<=", "not", "in", "is"}
UNKNOWN = formula("unknown")  # data that could not be followed
OPAQUE = formula("opaque")  # the same, of what may be a module
ABSENT = formula("absent")  # an attribute that was never set
CONFIG = formula("self")  # the config that a class is given
JSON = formula("json")  # what a config class is given

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": lambda a, b: [*a, *b] if type(a) in (list, tuple) else a + b,
    "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv, "%": operator.mod, "**": operator.pow,
    "==": operator.eq, "<": operator.lt, "<=": operator.le, "in": lambda item, holder: item in holder,
    "int": int, "round": round, "ceil": math.ceil, "log2": math.log2, "str": str, "lower": str.lower, "split": str.split,
    "len": len, "at": operator.getitem, "slice": lambda items, *bounds: items[slice(*bounds)], "range": lambda *a: list(range(*a)),
    "sum": sum, "min": min, "max": max, "strip": str.strip, "set": lambda items: sorted(set(items), key=str),
    "index": lambda items, item: items.index(item),
}  # fmt: skip


def compute(op: str, *args: Any) -> Any:
    """Do an operation now if its result is known, or else return its formula."""
    first = args[0]
    if op == "==" and any(map(has_objects, args)) and Formula not in map(type, args):
        return first is args[1]
    if op == "==" and is_op(first, "if") and type(args[1]) is not Formula and any(map(is_leaf, first.args[1:])):
        return choose(first.args[0], compute(op, first.args[1], args[1]), compute(op, first.args[2], args[1]))
    if op == "==" and (first is ABSENT or args[1] is ABSENT):
        return first is args[1]
    if op == "==" and args[1] is None and (type(first) is not Formula or first.op in NEVER_NONE):
        return first is None
    if any(arg is UNKNOWN or arg is OPAQUE or arg is ABSENT for arg in args):
        return OPAQUE if op == "at" and has_objects(first) else UNKNOWN
    is_structural = op in ("len", "at", "slice", "+", "*") and Formula not in map(type, args)
    if is_structural or all(map(is_known, args)) or op == "in" and type(args[1]) is dict and is_known(first):
        try:
            return OPERATIONS[op](*args)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return UNKNOWN
    if op == "+" and type(first) is not Formula and first in (0, "", [], ()):
        return args[1]
    if op in ("+", "-") and same(args[1], 0) or op in ("*", "//") and same(args[1], 1):
        return first
    if op == "len" and is_op(first, "for"):
        return compute("len", first.args[1])
    return formula(op, *args)


NEVER_NONE = {*OPERATIONS, "model", "config", "for", "with", "self", "opaque"} - {"at"}


def is_leaf(value: Any) -> bool:
    return type(value) is not Formula or value.has_objects or value is ABSENT or value.op in NEVER_NONE


def choose(condition: Any, yes: Any, no: Any) -> Any:
    if type(condition) is not Formula:
        return yes if condition else no
    if condition.op == "not":
        return choose(condition.args[0], no, yes)
    if condition.op in PREDICATES:
        opposite = formula("not", condition)
        yes = True if yes is condition else False if yes is opposite else yes
        no = False if no is condition else True if no is opposite else no
    if is_op(yes, "with") and yes.args[0] is no and yes.args[2] is ABSENT and condition is has(no, yes.args[1]):
        return yes
    if same(yes, no):
        return yes
    if condition is UNKNOWN and not has_objects([yes, no]):
        return UNKNOWN
    if condition.op in PREDICATES and type(yes) is bool and type(no) is bool:
        return condition if yes else negate(condition)
    return formula("if", condition, yes, no)


def negate(value: Any) -> Any:
    if type(value) is not Formula:
        return not value
    if value.op == "not" and is_op(value.args[0], *PREDICATES):
        return value.args[0]
    return UNKNOWN if value is UNKNOWN else formula("not", value)


def is_changed(holder: Any, depth: int = 3) -> bool:
    return is_op(holder, "with") or is_op(holder, "if") and depth > 0 and any(is_changed(side, depth - 1) for side in holder.args[1:])


def get(holder: Any, key: Any, default: Any = UNKNOWN) -> Any:
    """Look a key up in a dict or a config."""
    if type(holder) is dict and is_known(key):
        return holder.get(key, default)
    if is_op(holder, "with") and is_known(key) and is_known(holder.args[1]):
        if holder.args[1] != key:
            return get(holder.args[0], key, default)
        return default if holder.args[2] is ABSENT else holder.args[2]
    if is_op(holder, "if") and is_changed(holder):
        return choose(holder.args[0], get(holder.args[1], key, default), get(holder.args[2], key, default))
    if holder is UNKNOWN or holder is ABSENT:
        return UNKNOWN
    return formula("at", holder, key) if default is UNKNOWN else formula("get", holder, key, default)


def has(holder: Any, key: Any) -> Any:
    if is_op(holder, "with") and is_known(key) and is_known(holder.args[1]):
        return holder.args[2] is not ABSENT if holder.args[1] == key else has(holder.args[0], key)
    if is_op(holder, "if") and is_changed(holder):
        return choose(holder.args[0], has(holder.args[1], key), has(holder.args[2], key))
    return compute("in", key, holder)


def put(holder: Any, key: Any, value: Any) -> Any:
    """Return a copy with a key set, or without it if the value is ABSENT."""
    if type(holder) is dict and is_known(key):
        return {k: v for k, v in {**holder, key: value}.items() if v is not ABSENT}
    if type(holder) is list and type(key) is int and -len(holder) <= key < len(holder):
        return [value if i == key % len(holder) else item for i, item in enumerate(holder)]
    return UNKNOWN if holder is UNKNOWN else formula("with", holder, key, value)


def appended(new: Any, old: Any) -> Any:
    """Return the items by which a list has grown, or None if it was changed in another way."""
    if same(new, old):
        return []
    if type(new) is list and type(old) is list and same(new[: len(old)], old):
        return new[len(old) :]
    if is_op(new, "+") and (start := appended(new.args[0], old)) is not None:
        return compute("+", start, new.args[1])
    if is_op(new, "if") and all(appended(side, old) is not None for side in new.args[1:]):
        return choose(new.args[0], *(appended(side, old) for side in new.args[1:]))
    return new if same(old, []) else None
