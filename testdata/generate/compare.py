"""Two checkpoints of one run, with the differences between them as PyTorch computes them."""

from typing import Any

import torch
from common import Case, Family, State, llama, save_safetensors, train, write_json
from torch import Tensor, nn


def figures(a: Tensor, b: Tensor) -> dict[str, Any]:
    apart = b.double() - a.double()
    return {"differing": int((a != b).sum()), "largest": float(apart.abs().max()), "relative": float(apart.norm() / a.double().norm())}


def flat(state: State, part: str) -> Tensor:
    return torch.cat([value.flatten() for name, value in state.items() if part in name])


def save_run(case: Case, folder: str, model: nn.Module, optimizer: Any, scheduler: Any) -> dict[str, State]:
    step = scheduler.last_epoch
    save_safetensors(model.state_dict(), case.path(f"{folder}/model.safetensors"))
    model.config.to_json_file(case.path(f"{folder}/config.json"))
    case.save(optimizer.state_dict(), f"{folder}/optimizer.pt")
    case.save(scheduler.state_dict(), f"{folder}/scheduler.pt")
    write_json(case.path(f"{folder}/trainer_state.json"), {"global_step": step, "log_history": [{"step": n + 1} for n in range(step)]})
    return {
        "weights": {name: value.clone() for name, value in model.state_dict().items()},
        "exp_avg": {name: optimizer.state[p]["exp_avg"].clone() for name, p in model.named_parameters()},
    }


def generate(new: Family) -> None:
    case = new("fresh-optimizer")
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, 6, optimizer=optimizer, scheduler=scheduler)
    before = save_run(case, "before", model, optimizer, scheduler)
    case.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 6}, "before.pt")
    optimizer.state.clear()
    optimizer.param_groups[0]["betas"] = (0.9, 0.999)
    train(model, 2, optimizer=optimizer, scheduler=scheduler)
    after = save_run(case, "after", model, optimizer, scheduler)
    case.expect(
        "A run that was resumed without its optimizer state and with another beta. before.pt holds the first checkpoint as one file.",
        "compare", ["before", "after"],
        differences={kind: {name: figures(a, after[kind][name]) for name, a in state.items()} for kind, state in before.items()},
        layers=[figures(flat(before["weights"], f".layers.{n}."), flat(after["weights"], f".layers.{n}.")) for n in range(2)],
    )
