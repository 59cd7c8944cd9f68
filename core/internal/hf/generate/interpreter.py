"""Runs Python source on formulas: both sides of each `if` that a config decides, and the body of each loop once.

Lists and dicts are never changed in place. A change is assigned back to the expression that named them.
"""

import ast
import builtins
import importlib
import inspect
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

from formulas import (
    ABSENT,
    OPAQUE,
    UNKNOWN,
    Formula,
    Instance,
    Tensor,
    appended,
    choose,
    clock,
    compute,
    formula,
    get,
    has,
    has_objects,
    is_known,
    is_op,
    negate,
    put,
    same,
    walk,
)

OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"}
MUTATORS = {"append", "extend", "insert", "update", "pop", "setdefault", "reverse"}
Slot = tuple[Instance, str]  # a local variable, or an attribute
Writes = dict[Slot, Any]


class Raised(Exception):
    """The code that is being run raises."""


@dataclass(eq=False)
class Function:
    node: Any
    names: dict[str, Any]  # its globals
    outer: Instance | None  # the frame that it closes over
    defaults: dict[str, Any]


@dataclass(eq=False)
class Method:
    function: Any
    receiver: Any


@dataclass
class NextItem:
    """The statement that starts each round of a loop over known items."""

    loop: ast.For
    items: list[Any]


@cache
def functions_in(path: str) -> dict[int, ast.FunctionDef]:
    """Map the first line of each function of a file to it."""
    found, holders = {}, [ast.parse(Path(path).read_text())]
    while holders:
        for node in ast.iter_child_nodes(holders.pop()):
            if isinstance(node, ast.FunctionDef):
                found[min([node.lineno] + [decorator.lineno for decorator in node.decorator_list])] = node
            elif isinstance(node, ast.ClassDef | ast.If):
                holders.append(node)  # type: ignore[arg-type]
    return found


@cache
def source_of(function: Any) -> Function | None:
    code = function.__code__
    if not Path(code.co_filename).is_file() or (node := functions_in(code.co_filename).get(code.co_firstlineno)) is None:
        return None
    cells = {name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)}
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items() if p.default is not p.empty}
    return Function(node, function.__globals__, Instance(None, fields=cells), defaults)


@cache
def jumps(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Return | ast.Continue | ast.Break) for part in ast.walk(node))


@cache
def changed_names(node: ast.AST) -> list[str]:
    names = []
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            names.append(part.id)
        elif isinstance(part, ast.Attribute) and part.attr in MUTATORS or isinstance(part, ast.Subscript) and type(part.ctx) is ast.Store:
            names += [part.value.id] if isinstance(part.value, ast.Name) else []
    return sorted(set(names))


def is_data(value: Any) -> bool:
    return type(value) in (int, float, bool, str, list, tuple, dict) or type(value) is Formula and value is not ABSENT


def keys_in(condition: Any) -> str:
    """Name the config keys that a condition reads."""
    keys = [part.args[1] for part in walk(condition) if is_op(part, "at", "get") and type(part.args[1]) is str]
    return " ".join(dict.fromkeys(keys))


class Interpreter:
    """A frame is an Instance whose class is its Function. Subclasses say what attributes and calls mean."""

    def __init__(self) -> None:
        self.facts: dict[Formula, bool] = {}
        self.journal: list[tuple[Instance, str, Any]] = []
        self.loops: tuple[Formula, ...] = ()
        self.refusals: list[Any] = []  # formulas that give the keys at fault, for a config on which the code raises
        self.depth = 0

    def attribute(self, holder: Any, name: Any, default: Any = UNKNOWN) -> Any:
        raise NotImplementedError

    def set_attribute(self, holder: Any, name: Any, value: Any) -> Any:
        """Return the holder, or its changed copy."""
        raise NotImplementedError

    def call(self, function: Any, args: list[Any], keywords: Any) -> Any:
        raise NotImplementedError

    def mutate(self, holder: Any, method: str, args: list[Any], keywords: Any) -> tuple[Any, Any]:
        """Return a changed list or dict, and the method's result."""
        raise NotImplementedError

    def items_of(self, value: Any) -> Any:
        raise NotImplementedError

    def operate(self, op: str, *args: Any) -> Any:
        raise NotImplementedError

    def write(self, holder: Instance, name: str, value: Any) -> None:
        self.journal.append((holder, name, holder.fields.get(name, ABSENT)))
        holder.fields[name] = value

    def settle(self, value: Any) -> Any:
        """Drop the choices that the enclosing branches have made."""
        while is_op(value, "if") and value.args[0] in self.facts:
            value = value.args[1 if self.facts[value.args[0]] else 2]
        return value

    def truth(self, value: Any) -> Any:
        value = self.settle(value)
        if type(value) is not Formula:
            return bool(value)
        if value.op == "not":
            return negate(self.truth(value.args[0]))
        if value.op == "if" and value.has_objects:
            return choose(value.args[0], self.truth(value.args[1]), self.truth(value.args[2]))
        return False if value is ABSENT else UNKNOWN if value is OPAQUE else self.facts.get(value, value)

    def attempt(self, action: Callable[[], Any]) -> tuple[Any, Writes, list[Any]]:
        """Do something and undo it. Return its result, which may be Raised, what it wrote, and its refusals."""
        start, now, outer = len(self.journal), next(clock), self.refusals
        self.refusals = []
        try:
            result = action()
        except Raised:
            result = Raised
        writes: Writes = {}
        for holder, name, old in reversed(self.journal[start:]):
            if holder.born < now:
                writes.setdefault((holder, name), holder.fields[name])
                holder.fields[name] = old
        del self.journal[start:]
        refusals, self.refusals = self.refusals, outer
        return result, dict(reversed(writes.items())), refusals

    def branch(self, condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        condition = self.truth(condition)
        if type(condition) is not Formula:
            return yes() if condition else no()
        if condition.op == "not":
            return self.branch(condition.args[0], no, yes)
        sides = []
        for holds, action in (True, yes), (False, no):
            if condition is not UNKNOWN:
                self.facts[condition] = holds
            sides.append(self.attempt(action))
        self.facts.pop(condition, None)
        sound = [side for side in sides if side[0] is not Raised]
        if not sound:
            raise Raised
        refusals = [keys_in(condition) if result is Raised else own for result, _, own in sides]
        if any(refusals) and UNKNOWN not in walk(condition):
            self.refusals.append(choose(condition, *(own or None for own in refusals)))
        for holder, name in sound[0][1] | sound[-1][1]:
            old = holder.fields[name]
            new = [writes.get((holder, name), old) for _, writes, _ in (sound[0], sound[-1])]
            grown = [appended(side, old) for side in new] if name in ("[]", "{}") else [None]
            self.write(holder, name, choose(condition, *new) if None in grown else compute("+", old, choose(condition, *grown)))
        return choose(condition, sound[0][0], sound[-1][0])

    def each(self, value: Any, action: Callable[[Any], Any]) -> Any:
        """Act on each object that a value may be."""
        value = self.settle(value)
        if is_op(value, "if") and value.has_objects:
            return self.branch(value.args[0], lambda: self.each(value.args[1], action), lambda: self.each(value.args[2], action))
        return action(value)

    def repeat(self, items: Any, action: Callable[[Any], Any]) -> tuple[int, Any, Writes]:
        """Attempt an action once, on an item that stands for all."""
        level = len(self.loops)
        self.loops += (formula("item", level),)
        result, writes, refusals = self.attempt(lambda: action(self.loops[-1]))
        self.loops = self.loops[:-1]
        if refusals and items is not UNKNOWN:
            self.refusals.append(formula("for", level, items, refusals))
        return level, UNKNOWN if result is Raised else result, writes

    def over(self, items: Any, action: Callable[[Any], Any], op: str = "for") -> Any:
        """List an action's result for each item, or under "join" the items of those results."""
        if type(items) is list:
            results = [action(item) for item in items]
            return results if op == "for" else reduce(lambda a, b: compute("+", a, b), results, [])
        level, result, writes = self.repeat(items, action)
        for (holder, name), new in writes.items():
            self.write(holder, name, get(formula("fold", level, items, {"": holder.fields[name]}, {"": new}), ""))
        if op == "join" and type(result) is list and len(result) == 1:
            op, result = "for", result[0]
        return UNKNOWN if items is UNKNOWN and not has_objects(result) else formula(op, level, items, result)

    def loop(self, node: ast.For, items: Any, frame: Instance, attributes: Sequence[Slot] = ()) -> None:
        """Run a loop whose items depend on the config. What one round leaves to the next is the state of a fold."""
        state, refused = formula("state", len(self.loops)), len(self.refusals)
        slots = [(frame, name) for name in changed_names(node) if is_data(frame.fields.get(name, ABSENT))] + list(attributes)
        keys = {slot: str(i) for i, slot in enumerate(slots)}
        before = {key: holder.fields[name] for (holder, name), key in keys.items()}

        def body(item: Any) -> None:
            for (holder, name), key in keys.items():
                self.write(holder, name, get(state, key))
            self.assign(node.target, item, frame)
            self.run(node.body, frame)

        if any(isinstance(part, ast.Break | ast.Return) for part in ast.walk(node)):
            items = UNKNOWN
        level, _, writes = self.repeat(items, body)
        # Only running the body shows which attributes it changes, and a round may read what the last has left in them.
        changed = [
            (holder, name) for holder, name in writes if holder is not frame and name.isidentifier() and is_data(holder.fields[name])
        ]
        if changed and not attributes:
            del self.refusals[refused:]
            return self.loop(node, items, frame, changed)
        steps = {key: writes[slot] for slot, key in keys.items() if slot in writes}

        def carried(value: Any) -> list[str]:
            return [part.args[1] for part in walk(value) if is_op(part, "at") and part.args[0] is state and part.args[1] in steps]

        for (holder, name), new in writes.items():
            old = holder.fields[name]
            is_list = type(old) is list or is_op(old, "+", "for", "join", "if") and (is_op(new, "+", "if") or not name.isidentifier())
            growth = appended(new, get(state, keys[holder, name]) if (holder, name) in keys else old) if is_list else None
            if growth is not None and not carried(growth) and (type(old) is list or has_objects(growth)):
                op, each = ("for", growth[0]) if type(growth) is list and len(growth) == 1 else ("join", growth)
                self.write(holder, name, compute("+", old, formula(op, level, items, each)))
                continue
            first, step = {"": old}, {"": new if growth is None else compute("+", get(state, ""), growth)}
            needed = carried(step[""])
            for key in needed:
                if key not in first:
                    first[key], step[key] = before[key], steps[key]
                    needed += carried(steps[key])
            self.write(holder, name, get(formula("fold", level, items, first, step), ""))

    def invoke(self, function: Function, args: list[Any], keywords: Any) -> Any:
        if self.depth > 40:
            return OPAQUE
        spec, frame = function.node.args, Instance(function)
        names = [arg.arg for arg in spec.posonlyargs + spec.args]
        frame.fields.update(zip(names, args, strict=False))
        for name in names[len(args) :] + [arg.arg for arg in spec.kwonlyargs]:
            frame.fields[name] = get(keywords, name, function.defaults.get(name, UNKNOWN))
            keywords = put(keywords, name, ABSENT)
        if spec.vararg:
            frame.fields[spec.vararg.arg] = tuple(args[len(names) :])
        if spec.kwarg:
            frame.fields[spec.kwarg.arg] = keywords
        self.depth += 1
        try:
            body = function.node.body
            return self.run(body, frame) if isinstance(body, list) else self.evaluate(body, frame)
        finally:
            self.depth -= 1

    def run(self, statements: Sequence[Any], frame: Instance) -> Any:
        """Return what the statements return. A branch that may jump takes all later statements with it."""
        for i, node in enumerate(statements):
            rest = statements[i + 1 :]
            match node:
                case ast.Return(value):
                    return value and self.evaluate(value, frame)
                case ast.If():
                    result = self.run_if(node, rest if jumps(node) else [], frame)
                    if jumps(node):
                        return result
                case ast.For():
                    items = self.items_of(self.evaluate(node.iter, frame))
                    if type(items) is not list:
                        self.loop(node, items, frame)
                    elif jumps(node):
                        return self.run([NextItem(node, items), *rest], frame)
                    else:
                        for item in items:
                            self.assign(node.target, item, frame)
                            self.run(node.body, frame)
                case NextItem(loop, [item, *others]):
                    self.assign(loop.target, item, frame)
                    return self.run([*loop.body, NextItem(loop, others), *rest], frame)
                case ast.Continue() | ast.Break():
                    later = next((n for n, other in enumerate(rest) if type(other) is NextItem), len(rest))
                    return self.run(rest[later + isinstance(node, ast.Break) :], frame)
                case ast.With(body=body) | ast.Try(body=body):
                    return self.run([*body, *rest], frame)
                case _:
                    self.run_simple(node, frame)
        return None

    def run_if(self, node: ast.If, rest: Sequence[Any], frame: Instance) -> Any:
        test = self.evaluate(node.test, frame)
        return self.branch(test, lambda: self.run([*node.body, *rest], frame), lambda: self.run([*node.orelse, *rest], frame))

    def run_simple(self, node: Any, frame: Instance) -> None:
        match node:
            case ast.Expr(value):
                self.evaluate(value, frame)
            case ast.Assign(targets, value):
                result = self.evaluate(value, frame)
                for target in targets:
                    self.assign(target, result, frame)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.evaluate(value, frame), frame)
            case ast.AugAssign(target, op, value):
                self.assign(target, self.evaluate(ast.BinOp(target, op, value), frame), frame)
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, ABSENT, frame)
            case ast.Raise():
                raise Raised(frame.cls.node.name, getattr(node, "lineno", 0))
            case ast.Assert(test):
                self.run_if(ast.If(test, [], [ast.Raise()]), [], frame)
            case ast.FunctionDef(name):
                self.write(frame, name, self.define(node, frame))
            case ast.While():
                for name in changed_names(node):
                    self.write(frame, name, UNKNOWN)
            case ast.ImportFrom(module, names, level):
                for alias in names:
                    try:
                        source = importlib.import_module("." * level + (module or ""), frame.cls.names["__package__"])
                        self.write(frame, alias.asname or alias.name, getattr(source, alias.name))
                    except (ImportError, AttributeError):
                        self.write(frame, alias.asname or alias.name, OPAQUE)

    def define(self, node: Any, frame: Instance) -> Function:
        pairs = zip(reversed(node.args.args), reversed(node.args.defaults), strict=False)
        return Function(node, frame.cls.names, frame, {arg.arg: self.evaluate(value, frame) for arg, value in pairs})

    def assign(self, target: Any, value: Any, frame: Instance) -> None:
        match target:
            case ast.Name(name):
                self.write(frame, name, value)
            case ast.Tuple(targets) | ast.List(targets):
                for i, part in enumerate(targets):
                    self.assign(part, self.operate("at", value, i), frame)
            case ast.Attribute(inner, name):
                holder = self.evaluate(inner, frame)
                if (changed := self.set_attribute(holder, name, value)) is not holder:
                    self.assign(inner, changed, frame)
            case ast.Subscript(inner, index):
                holder, key = self.evaluate(inner, frame), self.evaluate(index, frame)
                if type(holder) is Instance:
                    self.call(self.attribute(holder, "__setitem__"), [key, value], {})
                elif type(holder) is not Tensor:
                    self.assign(inner, put(holder, key, value), frame)

    def lookup(self, name: str, frame: Instance) -> Any:
        scope: Instance | None = frame
        while scope:
            if name in scope.fields:
                return self.settle(scope.fields[name])
            scope = scope.cls and scope.cls.outer
        return frame.cls.names.get(name, getattr(builtins, name, UNKNOWN))

    def evaluate(self, node: Any, frame: Instance) -> Any:
        match node:
            case ast.Name(name):
                return self.lookup(name, frame)
            case ast.Attribute(holder, name):
                return self.attribute(self.evaluate(holder, frame), name)
            case ast.Constant(value):
                return value
            case ast.Call():
                return self.evaluate_call(node, frame)
            case ast.BinOp(left, op, right):
                sides = self.evaluate(left, frame), self.evaluate(right, frame)
                if type(op) is ast.BitOr and is_known(sides):
                    return compute("+", *sides) if type(sides[0]) is list else sides[0] | sides[1]
                return self.operate(OPERATORS[type(op)], *sides) if type(op) in OPERATORS else UNKNOWN
            case ast.UnaryOp(ast.Not(), value):
                return negate(self.truth(self.evaluate(value, frame)))
            case ast.UnaryOp(ast.USub(), value):
                return self.operate("-", 0, self.evaluate(value, frame))
            case ast.BoolOp(op, [first, *others]):
                left, later = self.evaluate(first, frame), ast.BoolOp(op, others) if others[1:] else others[0]
                actions = (lambda: self.evaluate(later, frame), lambda: left)
                return self.branch(left, *(actions if isinstance(op, ast.And) else actions[::-1]))
            case ast.Compare(first, ops, others):
                values = [self.evaluate(part, frame) for part in [first, *others]]
                return reduce(lambda a, b: choose(a, b, False), map(self.compare, ops, values, values[1:]))
            case ast.IfExp(test, yes, no):
                return self.branch(self.evaluate(test, frame), lambda: self.evaluate(yes, frame), lambda: self.evaluate(no, frame))
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                listed = self.evaluate_all(items, frame)
                if isinstance(node, ast.Set):
                    return compute("set", listed)
                return tuple(listed) if isinstance(node, ast.Tuple) and type(listed) is list else listed
            case ast.Dict(keys, items):
                return self.evaluate_pairs([key and self.evaluate(key, frame) for key in keys], items, frame)
            case ast.Subscript(holder, ast.Slice(lower, upper, step)):
                return self.operate("slice", *(part and self.evaluate(part, frame) for part in (holder, lower, upper, step)))
            case ast.Subscript(holder, index):
                return self.operate("at", self.evaluate(holder, frame), self.evaluate(index, frame))
            case ast.Slice():
                return slice(None) if not (node.lower or node.upper or node.step) else UNKNOWN
            case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses) | ast.SetComp(item, clauses):
                return self.comprehend(item, clauses, frame)
            case ast.DictComp(key, value, clauses):
                return self.call(dict, [self.comprehend(ast.Tuple([key, value]), clauses, frame)], {})
            case ast.JoinedStr(pieces):
                return reduce(lambda a, b: compute("+", a, b), (self.evaluate(piece, frame) for piece in pieces), "")
            case ast.FormattedValue(value):
                return self.operate("str", self.evaluate(value, frame))
            case ast.NamedExpr(target, value):
                self.assign(target, self.evaluate(value, frame), frame)
                return self.evaluate(target, frame)
            case ast.Lambda():
                return self.define(node, frame)
        return UNKNOWN

    def compare(self, op: ast.cmpop, a: Any, b: Any) -> Any:
        match op:
            case ast.NotEq() | ast.IsNot():
                return negate(compute("==", a, b))
            case ast.In():
                return has(self.items_of(b) if type(b) in (Instance, set, frozenset, range) else b, a)
            case ast.NotIn():
                return negate(self.compare(ast.In(), a, b))
            case ast.Lt() | ast.LtE():
                return self.operate("<" if isinstance(op, ast.Lt) else "<=", a, b)
            case ast.Gt() | ast.GtE():
                return self.operate("<" if isinstance(op, ast.Gt) else "<=", b, a)
        return True if a is not UNKNOWN and same(a, b) else compute("==", a, b)

    def evaluate_all(self, nodes: list[Any], frame: Instance) -> Any:
        items: Any = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            items = compute("+", items, self.items_of(self.evaluate(node.value, frame)) if is_starred else [self.evaluate(node, frame)])
        return items

    def evaluate_pairs(self, keys: list[Any], nodes: list[Any], frame: Instance) -> Any:
        pairs: Any = {}
        for key, node in zip(keys, nodes, strict=True):
            value = self.evaluate(node, frame)
            pairs = self.mutate(pairs, "update", [value], {})[0] if key is None else put(pairs, key, value)
        return pairs

    def evaluate_call(self, node: ast.Call, frame: Instance) -> Any:
        args = self.evaluate_all(node.args, frame)
        args = args if type(args) is list else [formula("*args", args)]
        keywords = self.evaluate_pairs([word.arg for word in node.keywords], [word.value for word in node.keywords], frame)
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not args:
            args = [self.lookup("__class__", frame), frame.fields[frame.cls.node.args.args[0].arg]]
        if not isinstance(node.func, ast.Attribute):
            return self.call(self.evaluate(node.func, frame), args, keywords)
        holder = self.evaluate(node.func.value, frame)
        if isinstance(holder, logging.Logger) or holder is warnings:
            return None
        if node.func.attr in MUTATORS and type(holder) in (list, dict, Formula):
            changed, result = self.mutate(holder, node.func.attr, args, keywords)
            self.assign(node.func.value, changed, frame)
            return result
        name = node.func.attr
        return self.each(holder, lambda one: self.call(Method(name, one), args, keywords))

    def comprehend(self, item: Any, clauses: list[ast.comprehension], frame: Instance) -> Any:
        if not clauses:
            return [self.evaluate(item, frame)]

        def visit(value: Any) -> Any:
            inner = Instance(Function(frame.cls.node, frame.cls.names, frame, {}))
            self.assign(clauses[0].target, value, inner)
            keep = self.evaluate(ast.BoolOp(ast.And(), [ast.Constant(True), *clauses[0].ifs]), inner) if clauses[0].ifs else True
            return self.branch(keep, lambda: self.comprehend(item, clauses[1:], inner), list)

        return self.over(self.items_of(self.evaluate(clauses[0].iter, frame)), visit, "join")
