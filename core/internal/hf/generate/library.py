"""What the machinery of transformers does while a config or a model is made: base classes, Auto classes and ties."""

import dataclasses
import inspect
from typing import Any, cast

import transformers
from formulas import (
    ABSENT,
    CONFIG,
    JSON,
    OPAQUE,
    UNKNOWN,
    Formula,
    Instance,
    choose,
    compute,
    formula,
    get,
    has,
    has_objects,
    is_known,
    is_op,
    put,
    walk,
)
from interpreter import Method, Raised
from python import Python
from pytorch import nothing
from torch import nn
from transformers import CONFIG_MAPPING, PretrainedConfig, PreTrainedModel, activations, modeling_rope_utils
from transformers.models.auto.auto_factory import _BaseAutoModelClass

IS_4 = transformers.__version__.startswith("4.")
TYPES = {CONFIG_MAPPING[name]: name for name in sorted(CONFIG_MAPPING.keys(), key=lambda name: CONFIG_MAPPING[name].model_type == name)}
# What every config has, if it says nothing else.
COMMON: dict[str, Any] = {"is_encoder_decoder": False, "chunk_size_feed_forward": 0, "output_hidden_states": False, "return_dict": True}
COMMON |= dict.fromkeys(["architectures", "id2label", "label2id", "problem_type", "transformers_version"])
if IS_4:
    COMMON |= dict.fromkeys(["is_decoder", "add_cross_attention", "tie_encoder_decoder", "torchscript"], False)
    COMMON |= {"tie_word_embeddings": True, "pad_token_id": None, "cross_attention_hidden_size": None}
# These choose how a model runs, and not what it holds.
RUN_TIME = {"_attn_implementation": "eager", "_attn_implementation_internal": "eager", "gradient_checkpointing": False, "dtype": None}
# The arguments by which a model is built without one of its parts.
LEFT_OUT = {("add_pooling_layer", False): "pooler", ("remove_vision_encoder", True): "vision_encoder"}
WEIGHTED_ACTIVATIONS = ["prelu", "xielu"]
IGNORED = {
    "requires_backends", "rope_config_validation", "convert_rope_params_to_dict", "standardize_rope_params", "validate_rope",
    "validate_token_ids", "validate_layer_type", "validate_output_attentions", "verify_out_features_out_indices", "init_weights",
    "verify_backbone_config_arguments", "tie_weights", "lazy_load_kernel", "is_custom_code",
    "maybe_install_capturing_hooks", "is_deepspeed_zero3_enabled",
}  # fmt: skip


class SharedConfig:
    """The class of a config that modules hand on, and so see each other's changes to. Its formula is the field "="."""


def plain(value: Any) -> Any:
    return value.fields["="] if type(value) is Instance and value.cls is SharedConfig else value


def is_config(value: Any) -> bool:
    return type(value) is Instance and issubclass(value.cls, PretrainedConfig)


def label_count(given: Any) -> Any:
    labels = get(given, "id2label", None)
    return get(given, "num_labels", choose(labels, compute("len", labels), 2))


class Transformers(Python):
    def __init__(self) -> None:
        super().__init__()
        self.config_classes: dict[str, Any] = {}  # those that were met, by the name of their row
        self.methods: dict[str, Any] = {}  # of the configs of the model at hand
        self.root: Any = None  # the class of its outermost config
        self.stubs |= {
            PreTrainedModel.__init__: lambda model, config, *_, **__: self.set_attribute(model, "config", config),
            PreTrainedModel.post_init: self.tie_as_version_4 if IS_4 else nothing,
            PreTrainedModel._from_config.__func__: lambda cls, config, **_: self.call(cls, [config], {}),
            PretrainedConfig.from_dict.__func__: lambda cls, given, **_: self.call(cls, [], given),
            transformers.AutoConfig.for_model.__func__: lambda _, name, **given: formula("config", name, given.get("**", given)),
            getattr(PretrainedConfig, "__post_init__", PretrainedConfig.__init__): self.finish_config,
            activations.get_activation: self.activation,
        }
        if IS_4:
            self.stubs[PreTrainedModel._tie_or_clone_weights] = lambda _, a, b: self.set_attribute(a, "weight", self.attribute(b, "weight"))

    def activation(self, name: Any, **_: Any) -> Any:
        """Hardly any has a tensor. The common row lists those that do."""
        return Instance(nn.Identity) if type(name) is str and name not in WEIGHTED_ACTIVATIONS else formula("activation", name)

    def row_of(self, cls: Any) -> str:
        name = TYPES.get(cls, cls.__name__)
        self.config_classes[name] = cls
        return name

    def operate(self, op: str, *args: Any) -> Any:
        if op == "at" and args[0] is CONFIG_MAPPING:
            return Method(Method(transformers.AutoConfig.for_model.__func__, None), args[1])
        if op == "at" and args[0] is activations.ACT2FN:
            return self.activation(args[1])
        if op == "at" and args[0] is activations.ACT2CLS:
            return Method(activations.get_activation, args[1])
        if op == "at" and args[0] is modeling_rope_utils.ROPE_INIT_FUNCTIONS:
            return print
        return super().operate(op, *args)

    def items_of(self, value: Any) -> Any:
        return UNKNOWN if value is CONFIG_MAPPING else super().items_of(value)

    def compare(self, op: Any, a: Any, b: Any) -> Any:
        return UNKNOWN if b is CONFIG_MAPPING else super().compare(op, a, list(b) if b is activations.ACT2FN else b)

    def is_instance(self, value: Any, kinds: Any) -> Any:
        return super().is_instance(plain(value), kinds)

    def is_kind(self, value: Formula, kind: type) -> Any:
        if value.op == "model":
            return issubclass(PreTrainedModel, kind) or UNKNOWN
        if not issubclass(kind, PretrainedConfig):
            return super().is_kind(value, kind)
        if self.root and value is CONFIG:
            return issubclass(self.root, kind)
        if self.root and kind is not PretrainedConfig and kind.__module__ != self.root.__module__:
            return compute("==", get(value, "model_type", None), cast(Any, kind).model_type)
        return formula("is", value, "config")

    def has_attribute(self, holder: Any, name: Any) -> Any:
        return name in RUN_TIME or super().has_attribute(plain(holder), name)

    def attribute(self, holder: Any, name: Any, default: Any = UNKNOWN) -> Any:
        holder = plain(holder)
        if type(name) is str and name in RUN_TIME and (type(holder) is Formula or is_config(holder)):
            return RUN_TIME[name]
        if is_op(holder, "model") and name == "config":
            return holder.args[1]
        if is_op(holder, "model") and default is not UNKNOWN:
            return default
        if name == "per_layer_config" and type(holder) is Formula:
            return formula("layers", holder, get(holder, "per_layer_config", None))
        if is_config(holder) and type(name) is str:
            name = holder.cls.attribute_map.get(name, name)
            if not hasattr(holder.cls, name):
                default = get(JSON, name, default)
        return super().attribute(holder, name, default)

    def set_attribute(self, holder: Any, name: Any, value: Any) -> Any:
        if type(name) is str and name in RUN_TIME:
            return holder
        if plain(holder) is not holder:
            self.write(holder, "=", put(plain(holder), name, plain(value)))
            return holder
        if is_config(holder) and type(name) is str:
            name = holder.cls.attribute_map.get(name, name)
            if name != "num_labels" and isinstance(setter := getattr(holder.cls, name, None), property):
                self.call(setter.fset, [holder, value], {})
                return holder
        return super().set_attribute(holder, name, value)

    def mutate(self, holder: Any, method: str, args: list[Any], keywords: Any) -> tuple[Any, Any]:
        return super().mutate(holder, method, [plain(arg) for arg in args], keywords)

    def call_method(self, holder: Any, name: str, args: list[Any], keywords: Any) -> Any:
        if name in IGNORED:
            return keywords if name == "convert_rope_params_to_dict" else None
        if name == "from_config" and isinstance(holder, type) and issubclass(holder, _BaseAutoModelClass):
            model = formula("model", holder.__name__, plain(args[0] if args else get(keywords, "config")))
            for (keyword, value), part in LEFT_OUT.items():
                model = put(model, part, None) if get(keywords, keyword, None) is value else model
            return model
        if name == "from_dict" and type(holder) is Method:
            return self.call(holder, [], args[0])
        if name in ("from_pretrained", "get_config_dict"):
            return OPAQUE if name == "from_pretrained" else UNKNOWN
        if is_op(holder, "model"):
            if name == "get_output_embeddings" and holder.args[0] in ("AutoModel", "AutoModelForTextEncoding"):
                return None
            return holder if name in ("get_input_embeddings", "get_output_embeddings", "to", "eval") else UNKNOWN
        if name == "to_dict" and is_config(holder):
            return {key: value for key, value in holder.fields.items() if not has_objects(value)}
        if type(plain(holder)) is not Formula:
            return super().call_method(holder, name, args, keywords)
        match name:
            case "to_dict":
                return plain(holder)
            case "items" if self.root and (holder is CONFIG or is_op(holder, "with") and CONFIG in holder.args):
                keys = [key for key in inspect.signature(self.root.__init__).parameters if key not in ("self", "kwargs")]
                return [(key, get(holder, key)) for key in keys]
            case "__setattr__":
                return self.set_attribute(holder, *args)
            case "get_text_config":
                return get(plain(holder), "text_config", get(plain(holder), "decoder", plain(holder)))
            case "update":
                self.write(holder, "=", self.mutate(plain(holder), name, args, keywords)[0])
                return None
            case _ if name in self.methods:
                return self.call(self.methods[name], [holder, *args], keywords)
        return super().call_method(plain(holder), name, args, keywords)

    def call_library(self, function: Any, args: list[Any], keywords: Any) -> Any:
        if isinstance(function, type) and issubclass(function, PretrainedConfig):
            return formula("config", self.row_of(function), keywords)
        if getattr(function, "__name__", "") in IGNORED:
            return None
        if args and is_config(args[0]) and inspect.isfunction(function) and inspect.unwrap(function).__code__.co_filename == "<string>":
            return self.init_dataclass(args[0], keywords)
        if isinstance(function, type) and issubclass(function, PreTrainedModel):
            config = args[0] if args else get(keywords, "config")
            config = Instance(SharedConfig, fields={"=": config}) if type(config) is Formula and not config.has_objects else config
            args, keywords = [config, *args[1:]], put(keywords, "config", ABSENT)
        return super().call_library(function, args, keywords)

    def init_dataclass(self, config: Instance, given: Any) -> None:
        for field in dataclasses.fields(config.cls):
            default = field.default_factory() if callable(field.default_factory) else field.default
            default = config.fields.get(field.name, None if default is dataclasses.MISSING else default)
            self.set_attribute(config, field.name, get(given, field.name, default))
        for field in dataclasses.fields(config.cls):
            given = put(given, field.name, ABSENT)
        self.call(self.attribute(config, "__post_init__"), [], given)

    def finish_config(self, config: Instance, **keywords: Any) -> None:
        """The base class makes an attribute of each argument that is left."""
        given = keywords.get("**", keywords)
        if IS_4:
            for name, default in COMMON.items():
                self.set_attribute(config, name, default)
        passed = [part.args[1] for part in walk(given) if is_op(part, "with") and type(part.args[1]) is str]
        passed += [key for part in walk(given) if is_op(part, "merge") and type(part.args[0]) is dict for key in part.args[0]]
        for name in dict.fromkeys([*config.fields, *passed, *config.cls.attribute_map]):
            is_property = isinstance(getattr(config.cls, name, None), property)
            if not name.startswith("_") and not is_property and has(given, name) is not False:
                self.set_attribute(config, name, get(given, name, self.attribute(config, name, ABSENT)))
        if "per_layer_config" in passed:
            self.write(config, "per_layer_config", get(given, "per_layer_config", None))
        labels = get(JSON, "id2label", None) if IS_4 else self.attribute(config, "id2label", None)
        own = config.fields.get("num_labels", 2)
        own = choose(own.args[0], *(2 if side is ABSENT else side for side in own.args[1:])) if is_op(own, "if") else own
        self.write(config, "num_labels", get(given, "num_labels", choose(labels, compute("len", labels), own)))

    def tie_as_version_4(self, model: Instance) -> None:
        for module in [part for part in walk(model) if type(part) is Instance and hasattr(part.cls, "_tie_weights")]:
            try:
                self.call_method(module, "_tie_weights", [], {})
            except Raised:
                continue

    def settings(self, cls: Any) -> tuple[dict[str, Any], list[Any]]:
        """Return the attributes of a config class as formulas of its JSON, and when it refuses that."""
        config = Instance(cls)
        self.refusals, self.facts, self.loops, self.root = [], {}, (), None
        self.call(self.attribute(config, "__init__"), [], JSON)
        found = dict(config.fields)
        for name in dir(cls):
            member = inspect.getattr_static(cls, name)
            is_own = not hasattr(PretrainedConfig, name)
            if name.startswith("validate_") and not IS_4 and (is_own or member is not getattr(PretrainedConfig, name)):
                self.call_method(config, name, [], {})
            elif is_own and name not in found and not name.startswith("__") and (isinstance(member, property) or not callable(member)):
                value = self.attempt(lambda name=name: self.attribute(config, name))[0]  # type: ignore[misc]
                if value is not Raised:
                    found[name] = value if isinstance(member, property) or not is_known(value) else get(JSON, name, value)
        return found | {"model_type": cls.model_type}, self.refusals

    def build(self, cls: Any, config_class: Any) -> Any:
        """Return a model. One that is a part of what its config describes takes that part's config."""
        module = inspect.getmodule(config_class)
        kin = [own for own in vars(module).values() if isinstance(own, type) and issubclass(own, PretrainedConfig)]
        self.methods = {name: f for own in kin if own is not PretrainedConfig for name, f in vars(own).items() if inspect.isfunction(f)}
        self.refusals, self.facts, self.loops, self.root = [], {}, (), config_class
        sub_configs = config_class.sub_configs if isinstance(config_class.sub_configs, dict) else {}
        parts = [name for name, part in sub_configs.items() if part is cls.config_class is not config_class]
        return self.call(cls, [get(CONFIG, parts[0]) if parts else CONFIG], {})
