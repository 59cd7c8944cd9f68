"""The names and shapes of every architecture that transformers can build: python census.py [SEED]

Each model type is built on the meta device from a config with its defaults and few layers, and from one whose sizes and
switches are drawn at random. The file is named after transformers' major version, so run this once under each.
"""

import contextlib
import copy
import gzip
import json
import os
import random
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
warnings.simplefilter("ignore")

import torch  # noqa: E402
import transformers as hf  # noqa: E402
from transformers.models.auto import modeling_auto as auto  # noqa: E402

# The last of these that a model type has is its usual class.
HEADS = [
    "CTC", "OBJECT_DETECTION", "IMAGE_CLASSIFICATION", "CAUSAL_LM",
    "MASKED_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM",
]
LAYER_KEY = re.compile(r"(^|_)(n_layers?|layers|depth)$")
EXPERT_KEYS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]
SIZE_KEY = re.compile(r"size|dim|d_|n_embd|heads?$|rank|channels|width|positions?|buckets|bins")
# These say how a config is to be read, or ask for a download.
FIXED_KEY = re.compile(r"pretrained|timm|is_encoder_decoder|return_dict|^output_|torchscript|gradient")


def classes_of(model_type: str, mappings: list[str]) -> list[str]:
    found: list[str] = []
    for mapping in mappings:
        names = getattr(auto, mapping).get(model_type, ())
        found += [names] if isinstance(names, str) else names
    return list(dict.fromkeys(found))


def shrink(config: dict[str, Any], layers: int, experts: int) -> None:
    for key, value in list(config.items()):
        if isinstance(value, dict) and key != "backbone_config":
            shrink(value, layers, experts)
        elif key in EXPERT_KEYS and type(value) is int and value > experts:
            config[key] = experts
            config.update({top: 1 for top in ("num_experts_per_tok", "n_group", "topk_group") if config.get(top)})
        elif LAYER_KEY.search(key) and type(value) is int and value > layers and "depths" not in config:
            for derived in "stage_names", "out_features", "out_indices", "per_layer_config":
                config.pop(derived, None)
            config[key] = layers
            config.update({name: items[:layers] for name, items in config.items() if type(items) is list and len(items) == value})


def mend(config: dict[str, Any]) -> None:
    """Fill in what some default configs leave open, and their models need."""
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            mend(value)
    heads = config.get("num_attention_heads") or 1
    fallbacks = dict.fromkeys(EXPERT_KEYS, 2) | {
        "vocab_size": 64, "num_key_value_heads": heads, "head_dim": (config.get("hidden_size") or 64) // heads if type(heads) is int else 8,
        "num_experts_per_tok": 1, "n_shared_experts": 1, "prediction_length": 4, "context_length": 4, "vocabulary_map": {},
        "layer_types": ["full_attention"] * (config.get("num_hidden_layers") or 0),
    }
    config.update({key: fallback for key, fallback in fallbacks.items() if key in config and config[key] is None})
    config.update(pad_token_id=0, is_decoder=True)


def vary(config: dict[str, Any], chance: float, rng: random.Random) -> None:
    """Flip switches, change sizes, and leave keys to their defaults."""
    for key, value in list(config.items()):
        if isinstance(value, dict) and "model_type" in value:
            vary(value, chance, rng)
        elif FIXED_KEY.search(key) or rng.random() > chance:
            continue
        elif type(value) is bool:
            config[key] = not value
        elif type(value) is int and "vocab_size" in key:
            config[key] += rng.randrange(1, 100)
        elif type(value) is int and SIZE_KEY.search(key) and not key.endswith("_id"):
            config[key] = value // 2 if "head" in key and value % 2 == 0 else value * rng.choice([2, 3])
        elif key in ("depths", "hidden_sizes") and type(value) is list:
            config[key] = [rng.randint(1, 3) if key == "depths" else size * 2 for size in value]
        elif key != "model_type" and not LAYER_KEY.search(key) and key not in EXPERT_KEYS and rng.random() < 0.3:
            del config[key]


def composites() -> Iterator[tuple[str, Any]]:
    """Models made of others, which have no default config, and those that are part of what their config describes."""
    text, image = hf.BertConfig(num_hidden_layers=2), hf.ViTConfig(num_hidden_layers=3)
    for stem, encoder in {"": text, "Vision": image, "Speech": hf.Wav2Vec2Config(num_hidden_layers=3)}.items():
        pair = getattr(hf, stem + "EncoderDecoderConfig").from_encoder_decoder_configs(copy.deepcopy(encoder), hf.GPT2Config(n_layer=4))
        yield stem + "EncoderDecoderModel", pair
    yield "VisionTextDualEncoderModel", hf.VisionTextDualEncoderConfig.from_vision_text_configs(image, text)
    parts = {"text_encoder": hf.T5Config(), "audio_encoder": hf.EncodecConfig(), "decoder": hf.MusicgenDecoderConfig()}
    yield "MusicgenForConditionalGeneration", hf.MusicgenConfig(**{name: part.to_dict() for name, part in parts.items()})
    yield "T5EncoderModel", hf.T5Config(num_layers=2, num_decoder_layers=5)
    yield "WhisperForAudioClassification", hf.WhisperConfig(encoder_layers=2, decoder_layers=5)
    yield "WhisperForCausalLM", hf.WhisperConfig(encoder_layers=5, decoder_layers=2)
    yield "CLIPVisionModelWithProjection", hf.CLIPVisionConfig()


def packed(state: Mapping[str, Any]) -> list[list[Any]]:
    """[name with # for its first number, shape, the numbers], which keeps the file small."""
    groups: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            number = re.search(r"(?<=\.)\d+(?=\.)", name)
            pattern = name[: number.start()] + "#" + name[number.end() :] if number else name
            groups.setdefault((pattern, tuple(tensor.shape)), []).append(int(number[0]) if number else 0)
    return [[pattern, shape, numbers] for (pattern, shape), numbers in groups.items()]


def as_saved(model: Any) -> dict[str, Any]:
    """What save_pretrained writes: tied tensors once, and in transformers 5 under their older names."""
    state = model.state_dict(keep_vars=True)
    tied = getattr(model, "all_tied_weights_keys", {})
    once = {id(state[name]): name for name in sorted(reversed(state), key=lambda name: name not in tied)}
    unsaved = model._keys_to_ignore_on_save or ()
    state = {name: tensor.detach() for name, tensor in state.items() if once[id(tensor)] == name and name not in unsaved}
    if hf.__version__ < "5":
        return state
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def record(name: str, given: dict[str, Any]) -> str:
    """Build a model as from_pretrained would, from the JSON that is recorded."""
    architecture = getattr(hf, name)
    text = re.sub(r"-?\b(Infinity|NaN)\b", "1e308", json.dumps(given | {"architectures": [name]}))
    config = hf.CONFIG_MAPPING[given["model_type"]].from_dict(json.loads(text))
    if type(part := getattr(config, "text_config", None)) is architecture.config_class:
        config = part
    with torch.device("meta"):
        model = architecture(config)
    states = [packed(model.state_dict())]
    if (saved := packed(as_saved(model))) != states[0]:
        states.append(saved)
    return json.dumps({"class": name, "config": json.loads(text), "states": states}, separators=(",", ":"))


def as_stored(config: Any, model_type: str) -> dict[str, Any]:
    stored = json.loads(config.to_json_string(), object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part)
    return stored | {"model_type": model_type}


def attempts(default: dict[str, Any], chances: list[float], rng: random.Random) -> Iterator[dict[str, Any]]:
    """Yield ever plainer configs, for one to be found that builds."""
    for chance in chances:
        for needs_mending in False, True:
            config = copy.deepcopy(default)
            shrink(config, rng.randint(2, 5) if chance else 3, rng.randint(2, 5))
            if needs_mending:
                mend(config)
            vary(config, chance, rng)
            yield config


def records(rng: random.Random) -> Iterator[str]:
    every_task = [name for name in dir(auto) if re.fullmatch("MODEL_.*MAPPING_NAMES", name)]
    for model_type in sorted(hf.CONFIG_MAPPING.keys()):
        common = classes_of(model_type, ["MODEL_MAPPING_NAMES"] + [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS])
        if not common:
            continue
        try:
            default = as_stored(hf.CONFIG_MAPPING[model_type](), model_type)
        except Exception:
            continue
        plans = [(common[-1], [0.0]), (rng.choice(classes_of(model_type, every_task)), [0.5, 0.3, 0.1])]
        for name, chances in plans:
            for config in attempts(default, chances, rng):
                with contextlib.suppress(Exception):
                    yield record(name, config)
                    break
            else:
                print("not built:", name, file=sys.stderr)
    for name, config in composites():
        yield record(name, as_stored(config, config.model_type))


if __name__ == "__main__":
    hf.PreTrainedModel.initialize_weights = lambda _: None  # Only shapes matter.
    lines = list(records(random.Random(int(sys.argv[1]) if sys.argv[1:] else 1)))
    path = Path(__file__).resolve().parent.parent / f"cases/census/transformers-{hf.__version__[0]}.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    print(len(lines), "models")
