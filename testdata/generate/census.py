"""The names and shapes of every architecture that transformers can build: python census.py

Each is built from its default config on the meta device, which makes it small whatever its size, and again with few
layers. The families that depickle knows exactly are built in each class and with each setting that adds a tensor.
The file is named after transformers' major version, so run this once under each.
"""

import copy
import gzip
import json
import os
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

HEADS = [
    "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ",
    "MASKED_LM", "IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "CTC",
]
LAYER_KEY = re.compile(r"(^|_)(n_layers?|layers|depth)$")
EXPERT_KEYS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]
SMALL = {"vocab_size": 24, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": None}
GROUPED = {"intermediate_size": 12, "num_key_value_heads": 2}
VARIANTS: list[dict[str, Any]] = [
    {}, {"tie_word_embeddings": True}, {"tie_word_embeddings": False}, {"num_labels": 5}, {"head_dim": 6},
    {"attention_bias": True}, {"mlp_bias": True}, {"add_cross_attention": True, "n_inner": 20},
]


def classes_of(model_type: str) -> list[str]:
    found: list[str] = []
    for mapping in ["MODEL_MAPPING_NAMES"] + [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS]:
        names = getattr(auto, mapping).get(model_type, ())
        found += [names] if isinstance(names, str) else names
    return list(dict.fromkeys(found))


def shrink(config: Any, is_count: Any, most: int) -> None:
    for key, value in list(vars(config).items()):
        if isinstance(value, hf.PretrainedConfig):
            shrink(value, is_count, most)
        elif is_count(key) and type(value) is int and value > most:
            setattr(config, key, most)
            if isinstance(kinds := vars(config).get("layer_types"), list) and len(kinds) == value:
                config.layer_types = kinds[:most]


def mend(config: Any) -> None:
    """Fill in what some default configs leave open, and their models need."""
    for value in list(vars(config).values()):
        if isinstance(value, hf.PretrainedConfig):
            mend(value)
    values = vars(config)
    heads = values.get("num_attention_heads") or 1
    fallbacks = dict.fromkeys(EXPERT_KEYS, 2) | {
        "vocab_size": 64, "num_key_value_heads": heads, "head_dim": (values.get("hidden_size") or 64) // heads if type(heads) is int else 8,
        "num_experts_per_tok": 1, "n_shared_experts": 1, "prediction_length": 4, "context_length": 4, "vocabulary_map": {},
        "layer_types": ["full_attention"] * (values.get("num_hidden_layers") or 0),
    }
    for key, fallback in fallbacks.items():
        if key in values and values[key] is None:
            setattr(config, key, fallback)
    config.pad_token_id, config.is_decoder, config.use_pretrained_backbone = 0, True, False


def composites() -> Iterator[tuple[str, Any]]:
    """Models made of others, which have no default config."""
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
    once = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    kept = set(once.values())
    state = {name: tensor for name, tensor in model.state_dict().items() if name in kept}
    if hf.__version__ < "5":
        return state
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def build(architecture: Any, config: Any) -> Any:
    if type(text := getattr(config, "text_config", None)) is architecture.config_class:
        config = text
    with torch.device("meta"):
        try:
            return architecture(copy.deepcopy(config))
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError):
            mend(config := copy.deepcopy(config))
            return architecture(config)


def record(name: str, config: Any) -> dict[str, Any]:
    model = build(getattr(hf, name), config)
    model.config.architectures = [name]
    states = [packed(model.state_dict())]
    if (saved := packed(as_saved(model))) != states[0]:
        states.append(saved)
    text = re.sub(r"-?\b(Infinity|NaN)\b", "null", model.config.to_json_string())
    return {"class": name, "config": json.loads(text), "states": states}


def configs() -> Iterator[tuple[str, Any]]:
    for model_type in hf.CONFIG_MAPPING:
        try:
            config = hf.CONFIG_MAPPING[model_type]()
            shrink(config, EXPERT_KEYS.__contains__, 2)
            few = copy.deepcopy(config)
            shrink(few, LAYER_KEY.search, 3)
        except Exception as error:
            print("no config:", model_type, type(error).__name__, file=sys.stderr)
            continue
        names = classes_of(model_type)
        yield from ((name, config) for name in names[-1:])
        yield from ((name, few) for name in names)
    yield from composites()
    for model_type, stem in {"gpt2": "GPT2", "llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}.items():
        for variant in VARIANTS:
            config = hf.CONFIG_MAPPING[model_type](**SMALL, **({} if model_type == "gpt2" else GROUPED), **variant)
            names = [*classes_of(model_type), stem + "ForSequenceClassification", stem + "ForTokenClassification"]
            yield from ((name, config) for name in names)


if __name__ == "__main__":
    lines = []
    for name, config in configs():
        try:
            lines.append(json.dumps(record(name, config), separators=(",", ":")))
        except Exception as error:
            print("not built:", name, type(error).__name__, file=sys.stderr)
    path = Path(__file__).resolve().parent.parent / f"cases/census/transformers-{hf.__version__[0]}.jsonl.gz"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress("\n".join(dict.fromkeys(lines)).encode(), mtime=0))
    print(len(lines), "models")
