"""Writes what each class of the installed transformers expects: python main.py [MODEL_TYPE...]

Run it under transformers 4.57 and under 5. Each writes its own table, a line of JSON for each config class.
Given model types, it replaces only their lines.
"""

import gzip
import inspect
import json
import math
import os
import re
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
warnings.simplefilter("ignore")

import transformers  # noqa: E402
from formulas import (  # noqa: E402
    ABSENT,
    CONFIG,
    JSON,
    OPAQUE,
    PLAIN,
    UNKNOWN,
    Formula,
    Instance,
    Tensor,
    choose,
    compute,
    formula,
    get,
    has_objects,
    is_op,
    negate,
    parts,
    same,
    walk,
)
from interpreter import Raised  # noqa: E402
from library import COMMON, IS_4, WEIGHTED_ACTIVATIONS, SharedConfig, Transformers, label_count, plain  # noqa: E402
from python import may_register  # noqa: E402
from pytorch import sizes  # noqa: E402
from torch import nn  # noqa: E402
from transformers import CONFIG_MAPPING, PreTrainedModel, activations  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

TABLE = Path(__file__).resolve().parent.parent / "classes.txt.gz"
# The Auto classes by which one model builds another, or by which a folder is commonly loaded.
AUTO = {
    "AutoModel": "", "AutoModelForCausalLM": "FOR_CAUSAL_LM_", "AutoBackbone": "FOR_BACKBONE_", "AutoModelForMaskedLM": "FOR_MASKED_LM_",
    "AutoModelForSeq2SeqLM": "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "AutoModelForImageTextToText": "FOR_IMAGE_TEXT_TO_TEXT_",
    "AutoModelForTextEncoding": "FOR_TEXT_ENCODING_", "AutoModelForKeypointDetection": "FOR_KEYPOINT_DETECTION_",
    "AutoModelForDepthEstimation": "FOR_DEPTH_ESTIMATION_",
}  # fmt: skip
# The table is unpacked only as far as it is needed, so the commonest come first.
FIRST = ["", "llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "gpt2", "bert", "roberta"]
# The census shows that these come out wrong, so they are not checked.
MISREAD = {"graphormer", "jukebox", "mega", "t5gemma", "transfo-xl"} if IS_4 else {"emu3"}


def renames(key: str) -> list[Any]:
    """List how transformers 5 renames and converts stored tensors, for a class or a model type."""
    if IS_4:
        return []
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    rules = []
    for rule in get_checkpoint_conversion_mapping(key) or []:
        steps = [[type(op).__name__, *(int(n) for n in vars(op).values() if isinstance(n, int))] for op in getattr(rule, "operations", [])]
        steps = [["Group"]] if type(rule).__name__ == "GroupWeightRename" else steps
        rules.append([list(rule.source_patterns), list(rule.target_patterns), *steps])
    return rules


class Freezer:
    """Turns a model into one formula."""

    def __init__(self, python: Transformers, model: Instance) -> None:
        self.python, self.root = python, model
        self.uses: Counter[Any] = Counter()
        self.numbers: dict[Any, int] = {}
        self.done: dict[int, Any] = {}
        self.count(model, 0)

    def children(self, module: Instance) -> dict[str, Any]:
        return {name: value for name, value in module.fields.items() if may_register(value) or name in ("[]", "{}") and value != []}

    def count(self, value: Any, depth: int) -> None:
        """Count the places of each module and tensor. One that a loop repeats has several."""
        if type(value) in (Instance, Tensor):
            self.uses[value] += 1
            if type(value) is Instance and self.uses[value] == 1:
                self.count(self.children(value), len(value.loops))
            self.uses[value] += depth > len(value.loops)
        elif is_op(value, "if"):
            self.count(value.args[1:], depth)
        elif has_objects(value):
            for part in parts(value):
                self.count(part, value.args[0] + 1 if is_op(value, "for", "join", "fold") else depth + is_op(value, "*"))

    def freeze(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if kind in (list, tuple):
            return [self.freeze(item) for item in value]
        if kind is dict:
            return {key: self.freeze(item) for key, item in value.items()}
        if id(value) not in self.done:
            self.done[id(value)] = None  # A module may refer to its parent.
            self.done[id(value)] = self.freeze_object(value)
        return self.done[id(value)]

    def freeze_object(self, value: Any) -> Any:
        if type(value) is Formula:
            if not value.has_objects or value is OPAQUE:
                return UNKNOWN if value is OPAQUE else value
            args = self.freeze(value.args)
            return choose(*args) if value.op == "if" else formula(value.op, *args)
        if type(value) is Tensor:
            frozen = formula(value.kind, *self.freeze(sizes([value.shape]))) if value.kind else None
        elif type(value) is Instance and value.cls is SharedConfig:
            return self.freeze(plain(value))
        elif type(value) is Instance:
            frozen = self.freeze_module(value)
        else:
            return None
        if frozen is None or self.uses[value] < 2:
            return frozen
        return formula("same", self.numbers.setdefault(value, len(self.numbers)), len(value.loops), frozen)

    def child(self, value: Any) -> Any:
        if is_op(value, "if"):
            sides = [self.child(side) for side in value.args[1:]]
            return choose(self.freeze(value.args[0]), *sides)
        return self.freeze(value) if type(value) in (Instance, Tensor, Formula) and has_objects(value) else None

    def freeze_module(self, module: Instance) -> Any:
        fields = {name: self.freeze(v) if name in ("[]", "{}") else self.child(v) for name, v in self.children(module).items()}
        fields = {name: value for name, value in fields.items() if value is not None and not (type(value) is list and not any(value))}
        if not fields:
            return None
        if refusals := self.freeze(module.fields.get("!")):
            fields["!"] = refusals
        if issubclass(module.cls, Conv1D):
            fields["@conv1d"] = True
        if issubclass(module.cls, PreTrainedModel):
            fields |= {"@" + name: self.freeze(value) for name, value in self.describe(module).items() if value}
            if module is self.root and module.cls.__name__.endswith("Backbone"):
                fields["channels"] = self.freeze(self.ask(lambda: self.python.attribute(module, "channels")))
        return formula("module", *(part for pair in fields.items() for part in pair))

    def ask(self, question: Any) -> Any:
        answer = self.python.attempt(question)[0]
        return None if answer is Raised else answer

    def path_to(self, module: Instance, wanted: Any, depth: int = 5) -> Any:
        if is_op(wanted, "if"):
            return self.path_to(module, wanted.args[1]) or self.path_to(module, wanted.args[2])
        for name, child in self.children(module).items():
            while is_op(child, "if"):
                child = child.args[1] if has_objects(child.args[1]) else child.args[2]
            if child is wanted:
                return name
            if type(child) is Instance and depth and (inner := self.path_to(child, wanted, depth - 1)):
                return f"{name}.{inner}"
        return None

    def describe(self, model: Instance) -> dict[str, Any]:
        """What from_pretrained asks of a model beside its tensors."""
        python, name = self.python, model.cls.__name__
        config = plain(model.fields.get("config", UNKNOWN))
        found = {
            "config": config,
            "optional": python.attribute(model, "_keys_to_ignore_on_load_missing", None),
            "ignored": python.attribute(model, "_keys_to_ignore_on_load_unexpected", None),
        }
        if model is self.root or IS_4:
            for role in "input", "output":
                layer = self.ask(lambda role=role: python.call_method(model, f"get_{role}_embeddings", [], {}))
                found[role] = layer and self.path_to(model, layer)
        if model is self.root:
            found["prefix"] = model.cls.base_model_prefix
        if IS_4:
            if name == "MarianMTModel":  # It has a tie_weights of its own.
                found["input"] = "model.decoder.embed_tokens"
            if found["output"]:
                found["tied"] = get(python.call_method(config, "get_text_config", [], {}), "tie_word_embeddings", True)
            elif model is not self.root:
                del found["input"]
            # Its own code ties these, in ways that are not all followed here. Marian's are.
            others = [key for key in model.cls._tied_weights_keys or [] if not re.search(key, f"{found['output']}.weight")]
            found["optional"] = [*(found["optional"] or []), *([] if name.startswith("Marian") else others)]
            mapping = model.cls._checkpoint_conversion_mapping if model is self.root else {}
            return found | {"renames": [[[old], [new]] for old, new in mapping.items()], "class": name if mapping else ""}
        if ties := python.attribute(model, "_tied_weights_keys", None):
            found["ties"] = choose(get(config, "tie_word_embeddings", False), ties, None)
        return found | ({"renames": rules, "class": name} if (rules := renames(name)) else {})


def encode(row: dict[str, Any]) -> str:
    """Spell formulas as JSON: [operation, arguments...], "$key" for a key of the config, ["@", n] for one that recurs."""
    uses: Counter[Formula] = Counter()
    shared: dict[Formula, int] = {}
    spelled: list[Any] = []
    defaults = row["defaults"]

    def key_of(value: Formula) -> str | None:
        is_own = value.op == "at" and value.args[0] is CONFIG
        is_given = value.op == "get" and value.args[0] is JSON and type(value.args[1]) is str
        return value.args[1] if is_own or is_given and same(defaults.get(value.args[1], ABSENT), value.args[2]) else None

    def count(value: Any) -> None:
        if type(value) is Formula:
            uses[value] += 1
        if type(value) is not Formula or uses[value] == 1:
            for part in parts(value):
                count(part)

    def spell(value: Any) -> Any:
        if type(value) in (list, tuple):
            return ["", *map(spell, value)]
        if type(value) is dict:
            return {str(key): spell(item) for key, item in value.items()}
        if type(value) is not Formula:
            is_plain = type(value) in PLAIN and not (type(value) is float and not math.isfinite(value))
            return ["unknown"] if not is_plain else value
        if type(key := key_of(value)) is str:
            return "$" + key
        if value in shared:
            return ["@", shared[value]]
        text = [value.op, *map(spell, value.args)]
        if uses[value] < 2 or len(str(text)) < 100:
            return text
        shared[value] = len(spelled)
        spelled.append(text)
        return ["@", shared[value]]

    count(row)
    encoded = {name: spell(value) for name, value in row.items() if value}
    return json.dumps(encoded | ({"shared": spelled} if spelled else {}), separators=(",", ":"))


def classes_of(model_type: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the classes that take a model type's config, and those that the Auto classes choose."""
    config_class, auto = CONFIG_MAPPING[model_type], {}
    for kind, stem in AUTO.items():
        if names := getattr(modeling_auto, f"MODEL_{stem}MAPPING_NAMES", {}).get(model_type):
            auto[kind] = names if isinstance(names, str) else names[0]
    mapped = [
        getattr(modeling_auto, name).get(model_type, ()) for name in dir(modeling_auto) if re.fullmatch("MODEL_.*MAPPING_NAMES", name)
    ]
    chosen = [name for names in mapped for name in ([names] if isinstance(names, str) else names)]
    package = sys.modules[config_class.__module__.rpartition(".")[0]]
    found = {}
    for name in dict.fromkeys([*auto.values(), *chosen, *sorted(getattr(package, "__all__", []))]):
        if re.search("(Config|Processor|Tokenizer|Extractor|Fast|Pil|Pre[Tt]rainedModel)$|^TF|^Flax", name):
            continue
        try:
            cls = getattr(transformers, name)
        except (AttributeError, ImportError, RuntimeError):
            continue
        if inspect.isclass(cls) and issubclass(cls, PreTrainedModel) and (cls.config_class is config_class or name in chosen):
            found[name] = cls
    return found, {kind: name for kind, name in auto.items() if name in found}


def common_row() -> dict[str, Any]:
    """What a config has if its own row does not say."""
    refusals = []
    for key in [] if IS_4 else ["layer_types", "mlp_layer_types"]:
        differs = negate(compute("==", compute("len", get(CONFIG, key)), get(CONFIG, "num_hidden_layers")))
        refusals.append(choose(get(CONFIG, "layer_types", None), choose(differs, f"{key} num_hidden_layers", None), None))
    derived = {"num_labels": label_count(JSON)}
    return {"defaults": COMMON, "derived": derived, "refusals": refusals}


def activation_modules() -> dict[str, Any]:
    states = {name: activations.ACT2FN[name].state_dict() for name in WEIGHTED_ACTIVATIONS}
    return {
        name: formula("module", *(part for key, tensor in state.items() for part in (key, formula("parameter", *tensor.shape))))
        for name, state in states.items()
    }


def report(name: str, error: Exception) -> None:
    """What is left out of the table is not checked."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    print(f"left out {name}: {error!r} at {Path(place.filename).name}:{place.lineno}", file=sys.stderr)


def make_row(python: Transformers, name: str, config_class: Any) -> dict[str, Any]:
    settings, refusals = python.settings(config_class)
    classes, auto = classes_of(name) if name in CONFIG_MAPPING else ({}, {})
    models = {}
    for class_name, cls in classes.items():
        try:
            model = python.build(cls, config_class)
            models[class_name] = name not in MISREAD and Freezer(python, model).freeze(model) or UNKNOWN
        except Exception as error:
            report(class_name, error)
            models[class_name] = UNKNOWN
    freezer = Freezer(python, Instance(nn.Module))
    row: dict[str, Any] = {"defaults": {}, "derived": {}, "aliases": config_class.attribute_map, "refusals": freezer.freeze(refusals)}
    common = common_row()["derived"] | {key: get(JSON, key, default) for key, default in COMMON.items()}
    for key, value in freezer.freeze(settings).items():
        if same(value, common.get(key, ABSENT)):
            continue
        is_default = (
            is_op(value, "get") and value.args[:2] == (JSON, key) and not any(type(part) is Formula for part in walk(value.args[2]))
        )
        row["defaults" if is_default else "derived"][key] = value.args[2] if is_default else value
    return row | {"renames": renames(config_class.model_type), "auto": auto, "classes": models}


def prune(rows: dict[str, dict[str, Any]]) -> None:
    """Keep the keys that some formula reads. A model that generates text keeps those that running it needs too."""

    def keys_read(value: Any, of_others: bool) -> set[str]:
        reads = [part for part in walk(value) if is_op(part, "at", "get", "in")]
        pairs = [part.args[::-1] if part.op == "in" else part.args[:2] for part in reads]
        return {key for holder, key in pairs if type(key) is str and holder is not JSON and (not of_others or holder is not CONFIG)}

    read_by_others = keys_read(list(rows.values()), True) | {"model_type", "tie_word_embeddings", "num_hidden_layers", "layer_types"}
    for name, row in rows.items():
        kept = read_by_others | keys_read(row, False) | {"mlp_layer_types", "num_labels"}
        kept |= {row.get("aliases", {}).get(key) for key in kept}
        runs = not IS_4 and "AutoModelForCausalLM" in row.get("auto", {})
        for part in "defaults", "derived":
            needed = kept | {
                key
                for key in row[part]
                if runs and not re.search("drop|^_|init|cache|_loss|^output_|version|label|problem|return_|dtype", key)
            }
            row[part] = {key: value for key, value in row[part].items() if not name or key in needed}


def by_likeness(lines: dict[str, str]) -> list[str]:
    """Put each line after the one that it is most like, as gzip looks only 32 KB back."""
    numbers: dict[str, int] = {}
    phrases = {}
    for name, line in lines.items():
        words = re.findall(r"[a-zA-Z_.]{3,}", line)
        phrases[name] = sum(1 << n for n in {numbers.setdefault(" ".join(words[i : i + 3]), len(numbers)) for i in range(len(words))})
    order = [name for model_type in FIRST if (name := "5 " + model_type) in lines] or [min(lines)]
    left = sorted(set(lines) - set(order))
    sizes = {name: bits.bit_count() for name, bits in phrases.items()}
    while left:
        last = phrases[order[-1]]
        order.append(max(left, key=lambda name: (phrases[name] & last).bit_count() / (sizes[name] + sizes[order[-1]])))
        left.remove(order[-1])
    return order


def main(model_types: list[str]) -> None:
    python = Transformers()
    rows = {"": common_row() | {"renames": renames("legacy"), "classes": activation_modules()}}
    python.config_classes = {name: CONFIG_MAPPING[name] for name in model_types or CONFIG_MAPPING.keys()}
    while waiting := [name for name in python.config_classes if name not in rows]:
        for name in waiting:
            try:
                rows[name] = make_row(python, name, python.config_classes[name])
            except Exception as error:
                report(name, error)
                del python.config_classes[name]
            python.journal.clear()
    prune(rows)
    old = gzip.decompress(TABLE.read_bytes()).decode().splitlines() if TABLE.exists() else []
    version = transformers.__version__[0] + " "
    lines = dict(line.split("\t") for line in old if model_types or not line.startswith(version))
    lines |= {version + name: encode(row) for name, row in rows.items()}
    text = "".join(f"{name}\t{lines[name]}\n" for name in (lines if model_types else by_likeness(lines)))
    TABLE.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(len(lines), "rows,", len(text), "bytes,", TABLE.stat().st_size, "compressed")


if __name__ == "__main__":
    sys.setrecursionlimit(20_000)
    main(sys.argv[1:])
