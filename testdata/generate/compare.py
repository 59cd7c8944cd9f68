"""Two checkpoints of one run, with the differences between them as PyTorch computes them."""

import argparse
import copy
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


def small_differences(case: Case) -> None:
    """Pairs of files NAME-a.pt and NAME-b.pt, with the verdict that each pair deserves."""
    linear, other, long = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), "k" * 500
    beside_the_weights = {
        "keys-spelled-alike": ({1: 1, "1": 5}, {1: 2, "1": 5}),
        "long-keys": ({long + "a": 1}, {long + "b": 1}),
        "seed-tensor": (torch.tensor(2**60), torch.tensor(2**60 + 1)),
        "long-int": (2**4000, 2**4000 + 1),
        "object-or-dict": (argparse.Namespace(), {}),
        "empty-or-absent": ({"a": {}, "b": 1}, {"b": 1}),
        "storage": (torch.ones(1).untyped_storage(), torch.zeros(1).untyped_storage()),
    }
    pairs: dict[str, tuple[str, Any]] = {
        name: ("same-model" if name == "storage" else "state-differs", [{"model": linear.state_dict(), "x": x} for x in both])
        for name, both in beside_the_weights.items()
    }
    pairs |= {
        "pickled-optimizer": ("different", [{"net": m, "opt": torch.optim.SGD(m.parameters())} for m in (linear, other)]),
        "activation": ("different", [nn.Sequential(linear, f) for f in (nn.ReLU(), nn.Tanh())]),
        "slope": ("different", [{"net": nn.Sequential(linear, nn.LeakyReLU(slope))} for slope in (0.1, 0.2)]),
        "eval-mode": ("state-differs", [{"model": copy.deepcopy(linear).train(mode)} for mode in (True, False)]),
    }
    for name, (_, (a, b)) in pairs.items():
        case.save(a, f"{name}-a.pt")
        case.save(b, f"{name}-b.pt")
    case.expect("Files that differ in one place, which is easy to miss.", "compare", ["slope-a.pt", "slope-b.pt"],
                verdicts={name: verdict for name, (verdict, _) in pairs.items()})


def generate(new: Family) -> None:
    small_differences(new("small-differences"))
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
