"""Checkpoints for the page's tests."""

import os
from typing import Any

import torch
from common import Family, fingerprints


class Command:
    """Unpickling it runs a harmless shell command."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.system, ("echo '<b>hello</b>'",)


class Callback:
    """A class of the trainer's own, which no allow-list knows."""

    def __init__(self) -> None:
        self.patience = 3


def generate(case: Family) -> None:
    untrusted = case("untrusted")
    weights = {
        "encoder.weight": torch.randn(40, 24) * torch.linspace(0.2, 2, 24),
        "encoder.bias": torch.tensor([-2.0, 0.0, 0.5, 3.0, float("nan")]),
        "<img src=x onerror=alert(1)>": torch.randn(2),
        "w" * 200: torch.randn(3),
        "turned\u202ethgiew": torch.randn(2),
    }
    weights["decoder.weight"] = weights["encoder.weight"]
    checkpoint = {
        "epoch": 3, "global_step": 1200, "pytorch-lightning_version": "2.5.0", "state_dict": weights,
        "callbacks": {"stop": Callback(), "hook": Command()},
        "hyper_parameters": {"lr": 0.0003, "note": "<script>alert(2)</script>"},
    }
    untrusted.save(checkpoint, "last.ckpt")
    untrusted.expect("A Lightning checkpoint with a shell command, markup and a long name.", "convert", ["last.ckpt"], tensors=fingerprints(weights))
