"""Adapters of image pipelines, with the fuse_lora of diffusers as the authority."""

import copy
import re
from collections.abc import Callable
from typing import Any

import peft
import torch
from common import Case, Family, State, save_safetensors, write_json
from diffusers import (
    FluxPipeline,
    FluxTransformer2DModel,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from merges import shaken
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

WEIGHTS = "pytorch_lora_weights.safetensors"
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        block_out_channels=(2, 4), layers_per_block=1, norm_num_groups=2, cross_attention_dim=3, attention_head_dim=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        use_linear_projection=True, time_embedding_dim=4, in_channels=1, out_channels=1,
    )


def encoder(width: int) -> nn.Module:
    return LlamaModel(LlamaConfig(vocab_size=6, hidden_size=width, intermediate_size=6, num_hidden_layers=1, num_attention_heads=1))


def trained(model: nn.Module, **options: Any) -> tuple[State, dict[str, Any]]:
    """The tensors and the metadata that the training scripts of diffusers save."""
    config = peft.LoraConfig(**options)
    adapted = shaken(peft.inject_adapter_in_model(config, copy.deepcopy(model)))
    return peft.get_peft_model_state_dict(adapted), config.to_dict()


def fused(case: Case, file: str, model: Any, name: str, strength: float = 1.0) -> str:
    """Saves what diffusers makes of a model and a file, and returns the name of the result."""
    model, path = copy.deepcopy(model), case.path(file)
    options = {"weight_name": path.name, "return_lora_metadata": True}
    if isinstance(model, FluxTransformer2DModel):
        state, alphas, metadata = FluxPipeline.lora_state_dict(path.parent, return_alphas=True, **options)
        FluxPipeline.load_lora_into_transformer(state, alphas, model, metadata=metadata)
    else:
        state, alphas, metadata = StableDiffusionXLPipeline.lora_state_dict(path.parent, unet_config=model.config, **options)
        StableDiffusionXLPipeline.load_lora_into_unet(state, alphas, model, metadata=metadata)
    assert model.peft_config, "nothing was loaded"
    model.fuse_lora(lora_scale=strength)
    model.unload_lora()
    save_safetensors(model.state_dict(), case.path(name))
    return name


def merge(base: str, file: str, values: str, *flags: str, **fields: Any) -> dict[str, Any]:
    return {"run": ["lora", "merge", base, file, *flags, "-o", "OUT"], "exit": [0], "values": values, "atol": 1e-6, **fields}


def refused(base: str, file: str, mention: str) -> dict[str, Any]:
    return {"run": ["lora", "merge", base, file, "-o", "OUT"], "exit": [2], "warns": [mention]}


def renamed(case: Case, name: str, state: State, rename: Callable[[str], str]) -> str:
    save_safetensors({rename(key): value for key, value in state.items()}, case.path(name))
    return name


def in_kohya_names(shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Factors for weights of the given shapes, with a rank and an alpha that differ by module."""
    state = {}
    for i, (name, (outputs, *inputs)) in enumerate(shapes.items()):
        rank = 1 + i % 2
        state[f"lora_unet_{name}.lora_down.weight"] = 0.3 * torch.randn(rank, *inputs)
        state[f"lora_unet_{name}.lora_up.weight"] = 0.3 * torch.randn(outputs, rank, *[1] * (len(inputs) - 1))
        state[f"lora_unet_{name}.alpha"] = torch.tensor(0.5 + i % 3)
    return state


def own_names(case: Case, base: UNet2DConditionModel) -> list[dict[str, Any]]:
    text = [encoder(4), encoder(6)]
    layers, metadata = trained(base, r=2, lora_alpha=5, target_modules=[*ATTENTION, "conv1"], rank_pattern={"to_k": 3})
    first, second = (trained(model, r=1, lora_alpha=3, target_modules=["q_proj"]) for model in text)
    StableDiffusionXLPipeline.save_lora_weights(
        case.path("whole"), layers, first[0], second[0], unet_lora_adapter_metadata=metadata,
        text_encoder_lora_adapter_metadata=first[1], text_encoder_2_lora_adapter_metadata=second[1],
    )
    text[1].save_pretrained(case.path("encoder"))
    adapted = peft.get_peft_model(text[1], peft.LoraConfig(**second[1]))
    peft.set_peft_model_state_dict(adapted, {"base_model.model." + key: value for key, value in second[0].items()})
    save_safetensors(adapted.merge_and_unload().state_dict(), case.path("encoder-fused.safetensors"))
    mixed = renamed(case, "mixed-ranks.safetensors", layers, lambda key: "unet." + key)

    layers, metadata = trained(base, r=2, lora_alpha=3, target_modules=["to_v", "conv2"], use_dora=True)
    StableDiffusionXLPipeline.save_lora_weights(case.path("dora"), layers, unet_lora_adapter_metadata=metadata)

    def in_processor(key: str) -> str:
        key = re.sub(r"\.(to_[a-z]+)(\.0)?\.lora_", r".processor.\1_lora.", key)
        return "unet." + key.replace(".A.", ".down.").replace(".B.", ".up.")

    layers, _ = trained(base, r=2, target_modules=[f"mid_block.attentions.0.transformer_blocks.0.attn2.{name}" for name in ATTENTION])
    bare = renamed(case, "no-alpha.safetensors", layers, lambda key: "unet." + key)
    old = renamed(case, "processors.safetensors", layers, in_processor)
    return [
        {"run": ["lora", "verify", "whole"], "exit": [0], "report": {"lora": {"dialect": "diffusers", "needs_alpha": False}}},
        merge("unet", "whole", fused(case, f"whole/{WEIGHTS}", base, "weaker.safetensors", 0.6), "--strength", "0.6",
              warns=["text_encoder_2"]),
        merge("encoder", "whole", "encoder-fused.safetensors", warns=["unet"]),
        merge("unet", "dora", fused(case, f"dora/{WEIGHTS}", base, "dora-fused.safetensors"), never=["other models"]),
        merge("unet", bare, fused(case, old, base, "no-alpha-fused.safetensors"), warns=["records no alpha"]),
        merge("unet", old, "no-alpha-fused.safetensors"),
        refused("unet", mixed, "ranks differ"),
        refused("encoder", "dora", "unet"),
    ]


def original_names(case: Case, base: UNet2DConditionModel) -> list[dict[str, Any]]:
    state = in_kohya_names({
        "input_blocks_1_0_in_layers_2": (2, 2, 3, 3), "input_blocks_2_0_op": (2, 2, 3, 3), "input_blocks_3_0_skip_connection": (4, 2, 1, 1),
        "input_blocks_3_1_proj_in": (4, 4), "input_blocks_3_1_transformer_blocks_0_attn2_to_k": (4, 3),
        "middle_block_0_emb_layers_1": (4, 4), "middle_block_1_transformer_blocks_0_attn1_to_out_0": (4, 4),
        "middle_block_2_out_layers_3": (4, 4, 3, 3), "output_blocks_0_1_transformer_blocks_0_ff_net_0_proj": (32, 4),
        "output_blocks_1_1_proj_out": (4, 4), "output_blocks_1_2_conv": (4, 4, 3, 3), "output_blocks_3_0_out_layers_3": (2, 2, 3, 3),
    })
    # diffusers goes by patterns where alphas differ, so it gets a copy with each alpha in its B.
    scaled = {key: value for key, value in state.items() if not key.endswith("alpha")}
    for key in [key for key in scaled if key.endswith("up.weight")]:
        scaled[key] = scaled[key] * state[key.replace("lora_up.weight", "alpha")]
        scaled[key.replace("lora_up.weight", "alpha")] = torch.tensor(1.0)
    save_safetensors(scaled, case.path("sdxl.safetensors"))
    reference = fused(case, "sdxl.safetensors", base, "sdxl-fused.safetensors")
    save_safetensors(state, case.path("sdxl.safetensors"))
    return [merge("unet", "sdxl.safetensors", reference)]


def flux(case: Case) -> None:
    base = FluxTransformer2DModel(
        in_channels=2, num_layers=1, num_single_layers=1, attention_head_dim=2, num_attention_heads=2,
        joint_attention_dim=3, pooled_projection_dim=3, axes_dims_rope=(0, 0, 2),
    )
    base.save_pretrained(case.path("transformer"))
    double = {"attn_qkv": (12, 4), "attn_proj": (4, 4), "mlp_0": (16, 4), "mlp_2": (4, 16), "mod_lin": (24, 4)}
    shapes = {f"double_blocks_0_{side}_{name}": shape for side in ("img", "txt") for name, shape in double.items()}
    state = in_kohya_names(shapes | {"single_blocks_0_linear2": (4, 20), "single_blocks_0_modulation_lin": (12, 4)})
    # With one rank throughout, diffusers leaves the scales as it has folded them into the factors.
    state = {key: value.repeat(2, 1) if "down" in key and len(value) == 1 else value for key, value in state.items()}
    state = {key: value.repeat(1, 2) if "_up" in key and value.shape[1] == 1 else value for key, value in state.items()}
    save_safetensors(state, case.path("kohya.safetensors"))
    write_json(case.path("expected.json"), {
        "about": "An imitation of kohya's file for FLUX, whose fused layers diffusers keeps apart.",
        "steps": [merge("transformer", "kohya.safetensors", fused(case, "kohya.safetensors", base, "fused.safetensors"))],
    })


def generate(new: Family) -> None:
    case, base = new("unet"), unet()
    base.save_pretrained(case.path("unet"))
    write_json(case.path("expected.json"), {
        "about": "Files of save_lora_weights, and imitations of older ones and of kohya's for SDXL. "
                 "Small Llamas stand in for the text encoders.",
        "steps": own_names(case, base) + original_names(case, base),
    })
    flux(new("flux"))
