"""The common ways to save a plain network. Each export has to be a state dict that the bare network loads strictly."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from common import Family, save_safetensors, train, write_json
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel


def network() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 2))


def wrapped_inside(model: nn.Sequential, wrap: Any) -> nn.Sequential:
    model = copy.deepcopy(model)
    model[3] = wrap(model[3])
    return model


def generate(new: Family) -> None:
    warnings.simplefilter("ignore")
    case, model = new("ways"), network()
    optimizer = train(model, 2, lambda m: m(torch.randn(5, 3, 3, 3)).square().mean())
    state, moments, loss = model.state_dict(), optimizer.state_dict(), torch.tensor(0.25)
    averaged, shadow = AveragedModel(model), copy.deepcopy(model)
    for parameter in shadow.parameters():
        parameter.data.mul_(0.5)
    random_state = {"cpu": torch.get_rng_state(), "np": np.random.get_state()}
    ways: dict[str, Any] = {
        "state-dict": state,
        "module": model,
        "tutorial": {"epoch": 2, "model_state_dict": state, "optimizer_state_dict": moments, "loss": loss},
        "own-key": {"net": state, "opt": moments, "best_loss": loss, **random_state},
        "pair": (state, moments),
        "nested": {"model": {"state_dict": state, "name": "cnn"}, "optimizer": moments},
        "module-under-a-key": {"model": None, "ema": model, "optimizer": moments},
        "data-parallel": {"network": nn.DataParallel(torch.compile(model, backend="eager")).state_dict()},
        "compiled-part": wrapped_inside(model, lambda part: torch.compile(part, backend="eager")).state_dict(),
        "checkpointed-part": wrapped_inside(model, checkpoint_wrapper).state_dict(keep_vars=True),
        "averaged": averaged.state_dict(),
        "averaged-module": AveragedModel(nn.DataParallel(model)),
    }
    steps: list[dict[str, Any]] = []
    for name, value in ways.items():
        case.save(value, f"{name}.pt")
        steps.append({"run": ["convert", f"{name}.pt", "-o", "OUT"], "exit": [0], "values": "net.safetensors"})
    case.save({"net": state, "ema": {"decay": 0.9, "shadow_params": [p.detach() for p in shadow.parameters()]}}, "ema-list.pt")
    for path in ["ema", "ema.shadow_params"]:
        steps.append({"run": ["convert", "ema-list.pt", "--select", path, "-o", "OUT"], "exit": [0], "values": "ema.safetensors"})
    for name, expected in {"net": model, "ema": shadow}.items():
        network().load_state_dict(expected.state_dict(), strict=True)
        save_safetensors(expected.state_dict(), case.path(f"{name}.safetensors"))
    write_json(case.path("expected.json"), {"about": __doc__, "steps": steps})
