"""The benchmark's DeepSpeed row: a ZeRO-3 save in DeepSpeed's layout, and the steps by which its zero_to_fp32.py gathers one.

DeepSpeed itself is not needed. The moments are left out of the input, since no route reads them.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch


def write_save(path: Path, config: Mapping[str, Any], ranks: int) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**config, architectures=["LlamaForCausalLM"]))
    shapes = {name: p.shape for name, p in model.named_parameters()}
    stretch = sum(-(-shape.numel() // ranks) for shape in shapes.values())
    folder = path / "global_step1"
    folder.mkdir(parents=True)
    (path / "latest").write_text(folder.name)
    model.config.save_pretrained(path)
    for rank in range(ranks):
        placeholders = {name: torch.empty(0, dtype=torch.bfloat16) for name in model.state_dict()}
        torch.save({
            "module": placeholders, "buffer_names": [], "param_shapes": [shapes], "frozen_param_shapes": {},
            "shared_params": {"lm_head.weight": "model.embed_tokens.weight"},
            "global_steps": 1, "global_samples": ranks, "dp_world_size": ranks, "mp_world_size": 1,
        }, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        partition = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [torch.rand(stretch)]}
        torch.save({"optimizer_state_dict": partition}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def gather(source: Path, out: Path, mmap: bool) -> Callable[[], None]:
    """Like that script it holds the whole output, and writes a tied head as a copy."""
    from safetensors.torch import save_file

    def work() -> None:
        folder = source / (source / "latest").read_text()
        model = torch.load(folder / "zero_pp_rank_0_mp_rank_00_model_states.pt")
        paths = [folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(model["dp_world_size"])]
        stretches: list[torch.Tensor] = []
        state, start, mapped_at = {}, 0, 0
        for name, shape in model["param_shapes"][0].items():
            # Mapping the files afresh after each gigabyte lets go of their pages, which keeps the process under 8 GB.
            if not stretches or (start - mapped_at) * len(paths) * 4 > 1e9:
                stretches = [torch.load(path, mmap=mmap)["optimizer_state_dict"]["fp32_flat_groups"][0] for path in paths]
                mapped_at = start
            end = start + -(-shape.numel() // len(stretches))
            state[name] = torch.cat([stretch[start:end] for stretch in stretches])[: shape.numel()].view(shape)
            start = end
        state |= {alias: state[owner].clone() for alias, owner in model["shared_params"].items()}
        save_file(state, out / "model.safetensors", {"format": "pt"})

    return work
