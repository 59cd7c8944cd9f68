"""Whole files that the tests cut at every length, a save that was interrupted, and archives of other kinds."""

import io
import zipfile
from typing import Any
from unittest import mock

import torch
from common import Family, fingerprints, rezip, save_safetensors
from torch import nn


class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("turned", torch.arange(6, dtype=torch.bfloat16).view(2, 3).t())

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(ids)) + self.turned.sum()


class Failing(torch._C.PyTorchFileWriter):
    def write_record(self, name: str, *rest: Any) -> None:
        if name == "data/2":
            raise KeyboardInterrupt
        super().write_record(name, *rest)


def generate(family: Family) -> None:
    state = {"a.weight": torch.randn(4, 3), "empty": torch.zeros(0), "a.bias": torch.randn(9).half(), "b.weight": torch.randn(5, 5).t()}
    for name, options in {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}, "rezipped": {}}.items():
        case = family(name)
        path = case.save({"model": state, "step": 3}, "model.pt", **options)
        if name == "rezipped":
            rezip(path, deflate=True)
        case.expect(f"A whole {name} file.", "convert", ["model.pt"], tensors=fingerprints(state))
    case = family("safetensors")
    save_safetensors(state, case.path("model.safetensors"))
    case.expect("A whole safetensors file.", "convert", ["model.safetensors"], tensors=fingerprints(state))

    case, weights = family("interrupted"), {f"w{i}": torch.randn(3) for i in range(4)}
    with mock.patch.object(torch._C, "PyTorchFileWriter", Failing):
        try:
            case.save(weights, "model.pt")
        except KeyboardInterrupt:
            survivors = fingerprints({name: weights[name] for name in ("w0", "w1")})
    about = "Ctrl-C in torch.save closes the archive without the later storages."
    case.expect(about, "convert", ["model.pt"], options={"salvage": True}, tensors=survivors)

    case, model = family("exported"), Tied()
    program = torch.export.export(model, (torch.arange(3),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that wrote it.
    torch.export.save(program, case.path("model.pt2"))
    case.expect("torch.export with a tie and a transposed buffer.", "convert", ["model.pt2"], tensors=fingerprints(model.state_dict()))

    case = family("stable-baselines3")
    torch.save(state, policy := io.BytesIO())
    with zipfile.ZipFile(case.path("agent.zip"), "w") as archive:
        for member, data in {"data": b"{}", "policy.pth": policy.getvalue(), "_stable_baselines3_version": b"2.3.2"}.items():
            archive.writestr(zipfile.ZipInfo(member), data)
    case.expect("An imitation of what stable-baselines3 saves.", "refuse", ["agent.zip"], error_mentions=["policy.pth"])
