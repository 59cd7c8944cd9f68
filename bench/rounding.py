"""Trains a small LoRA, and prints how much of its gain in loss survives a merge to bfloat16.

ENV/bin/python bench/rounding.py MODEL TEXT_FILE LEARNING_RATE
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

WINDOW, HELD_OUT, STEPS = 96, 6, (3, 6, 10, 16, 24, 36)


def loss_of(model: torch.nn.Module, ids: torch.Tensor) -> float:
    with torch.no_grad():
        return float(model(input_ids=ids, labels=ids).loss)


def measure(model: peft.PeftModel, ids: torch.Tensor, before: float) -> str:
    exact = loss_of(model, ids)
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    weights = [layer.base_layer.weight.data for layer in layers]
    error = update = 0.0
    for layer, weight in zip(layers, weights, strict=True):
        delta = layer.get_delta_weight("default").detach()
        layer.base_layer.weight.data = (weight + delta).bfloat16().float()
        error += float((layer.base_layer.weight.data - weight - delta).square().sum())
        update += float(delta.square().sum())
    with model.disable_adapter():
        rounded = loss_of(model, ids)
    for layer, weight in zip(layers, weights, strict=True):
        layer.base_layer.weight.data = weight
    return f"rounding error {(error / update) ** 0.5:.0%}, gain {before - exact:.4f}, kept {(before - rounded) / (before - exact):.1%}"


def main() -> None:
    name, text, rate = sys.argv[1:]
    torch.manual_seed(0)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(Path(text).read_text()))
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    windows = windows[torch.randperm(len(windows))]
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).float()
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).eval()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=float(rate))
    before = loss_of(model, windows[:HELD_OUT])
    for step, window in enumerate(windows[HELD_OUT : HELD_OUT + max(STEPS), None], 1):
        model(input_ids=window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in STEPS:
            print(f"step {step}: {measure(model, windows[:HELD_OUT], before)}", flush=True)


if __name__ == "__main__":
    main()
