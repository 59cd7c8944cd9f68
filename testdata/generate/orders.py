"""The order in which Trainer's optimizer lists the parameters of real architectures, which safetensors loses.

Each line of ARCHITECTURE.txt and ARCHITECTURE-lora.txt is a parameter's group, its name and its shape.
"""

from typing import Any

import transformers
from common import Family, with_lora
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

SIZE = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
        "max_position_embeddings": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ARCHITECTURES: dict[Any, str] = {
    AutoModelForCausalLM: "bloom falcon gemma3_text gpt2 gpt_neox gptj llama opt phi phi3 qwen2 qwen3",
    AutoModelForMaskedLM: "bert distilbert modernbert",
    AutoModelForSeq2SeqLM: "bart t5",
    AutoModelForImageTextToText: "llava",
}
EXTRAS: dict[str, dict[str, Any]] = {
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2},
    "llava": {"text_config": dict(SIZE), "vision_config": SIZE | {"hidden_size": 4, "image_size": 4, "patch_size": 2}},
}


def listing(model: nn.Module) -> str:
    optimizer = transformers.Trainer(model, transformers.TrainingArguments("output", use_cpu=True, report_to=[])).create_optimizer()
    names = {p: name.replace(".default", "") for name, p in model.named_parameters()}
    return "".join(f"{i} {names[p]} {' '.join(map(str, p.shape))}\n" for i, group in enumerate(optimizer.param_groups) for p in group["params"])


def generate(new: Family) -> None:
    new.folder.mkdir()
    for task, names in ARCHITECTURES.items():
        for name in names.split():
            model = task.from_config(AutoConfig.for_model(name, **SIZE, **EXTRAS.get(name, {})))
            (new.folder / f"{name}.txt").write_text(listing(model))
            (new.folder / f"{name}-lora.txt").write_text(listing(with_lora(model, target_modules="all-linear")))
