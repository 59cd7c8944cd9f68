"""Fail unless two routes gave the same result: python check.py JOB OUR_FOLDER PYTHON_FOLDER"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open


def check_tensors(ours: Path, theirs: Path, rtol: float, atol: float) -> None:
    def opened(folder: Path) -> Any:  # Anew for each tensor, so that the pages of two whole models do not add up.
        return safe_open(folder / "model.safetensors", "pt")

    got, want = opened(ours).keys(), opened(theirs).keys()
    assert got == want, set(got) ^ set(want)
    for name in want:
        a, b = opened(ours).get_tensor(name), opened(theirs).get_tensor(name)
        if a.dtype != b.dtype or not torch.equal(a, b):
            torch.testing.assert_close(a, b, rtol=rtol, atol=atol, msg=lambda problem, name=name: f"{name}: {problem}")


def gguf_types(folder: Path) -> dict[str, int]:
    from gguf import GGUFReader

    return {tensor.name: tensor.tensor_type for tensor in GGUFReader(folder / "model.gguf").tensors}


def listing(folder: Path) -> dict[str, list[int]]:
    return {tensor["path"]: tensor["shape"] for tensor in report(folder)["tensors"]}


def moments(folder: Path) -> list[list[float]]:
    return [[row["exp_avg_norm"], row["exp_avg_sq_mean"]] for row in report(folder)["ghost"]["per_param"]]


def report(folder: Path) -> Any:
    return json.loads((folder / "report.json").read_text())


def check(job: str, ours: Path, theirs: Path) -> None:
    match job:
        case "convert" | "plain" | "average" | "ranks" | "zero":
            check_tensors(ours, theirs, rtol=0, atol=0)
        case "merge":  # Sums taken in another order may round to the neighbouring bf16 value.
            check_tensors(ours, theirs, rtol=2**-7, atol=1e-8)
        case "gguf":
            assert gguf_types(ours) == gguf_types(theirs), "the tensors' types differ"
        case "inspect":
            assert listing(ours) == listing(theirs), "the lists of tensors differ"
        case "ghost":
            torch.testing.assert_close(moments(ours), moments(theirs), rtol=1e-4, atol=0)
        case "run":
            assert report(ours)["run"]["output_ids"] == report(theirs)["run"]["output_ids"], "the generated tokens differ"
        case "score":
            torch.testing.assert_close(report(ours)["score"]["logprobs"], report(theirs)["score"]["logprobs"], rtol=0, atol=1e-3)
        case _:
            raise ValueError(job)


if __name__ == "__main__":
    check(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
