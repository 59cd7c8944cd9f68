"""Adapters that train more than linear layers: fused experts and single tokens. With PEFT 0.19.1 or later, the experts' factors swap."""

from typing import Any

import peft
import torch
import transformers as hf
from common import VOCAB, Case, Family, save_adapter, with_lora
from merges import expect, merged, save_base, shaken, small
from safetensors.torch import load_file

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 16,
    "initializer_range": 0.2,
}
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def stored(case: Case, model: peft.PeftModel) -> dict[str, torch.Tensor]:
    """The merged model under the names that transformers saves it by. `merged` has proved it by its logits."""
    merged(case, model)
    model.merge_and_unload().save_pretrained("merged")
    return load_file("merged/model.safetensors")


def merge(case: Case, about: str, base: Any, *, grow: int = 0, **lora: Any) -> None:
    save_base(case, base)
    if grow:
        base.resize_token_embeddings(VOCAB + grow, mean_resizing=False)
    model = shaken(with_lora(base, **lora))
    save_adapter(model, case.path("adapter"), save_embedding_layers=bool(grow))
    expect(case, about, ["base", "adapter"], stored(case, model))


def qwen3() -> Any:
    """Its gate_up_proj is square, so that only PEFT's version tells which way the factors go."""
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**SIZES, num_experts=3, moe_intermediate_size=4))


def gpt_oss() -> Any:
    """It stores its experts stacked and transposed, and its down_proj is square."""
    return hf.GptOssForCausalLM(
        hf.GptOssConfig(**SIZES, num_local_experts=3, intermediate_size=8, rope_parameters={"rope_type": "default"})
    )


def experts(new: Family) -> None:
    version = ".".join(peft.__version__.split(".")[:2])
    merge(
        new(f"experts-apart-{version}"),
        "Experts that are stored one by one, and their router.",
        qwen3(),
        target_parameters=[*BOTH, "mlp.gate.weight"],
        rank_pattern={"down_proj": 3},
        alpha_pattern={"gate_up_proj": 10},
    )
    merge(new(f"experts-stacked-{version}"), "Experts that are stored stacked.", gpt_oss(), target_modules=[], target_parameters=BOTH)


def generate(new: Family) -> None:
    experts(new)
    merge(new("tokens-tied"), "A tied head shares the trained rows.", small(tie_word_embeddings=True), trainable_token_indices=[7, 2])
    merge(new("tokens-of-both"), "The head has rows of its own.", small(), trainable_token_indices={"embed_tokens": [3], "lm_head": [5, 4]})
    merge(
        new("tokens-added"),
        "The rows are those of new tokens.",
        small(tie_word_embeddings=True),
        grow=2,
        trainable_token_indices=[VOCAB, VOCAB + 1],
    )

    case, base = new("tokens-in-a-state"), small(tie_word_embeddings=True)
    save_base(case, base)
    model = shaken(with_lora(base, trainable_token_indices=[7, 2]))
    case.save(model.state_dict(), "run/state.pt")
    model.peft_config["default"].save_pretrained(case.path("run"))
    base.config.save_pretrained(case.path("run"))
    expect(case, "A full state repeats the rows for its tied head.", ["run"], merged(case, model))
