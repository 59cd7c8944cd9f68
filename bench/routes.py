"""Do one job the usual way: python routes.py JOB INPUT OUTPUT_FOLDER [--mmap]

Each job imports only what it needs. The last line printed is the seconds that it took after that.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], None]
TRANSPOSED = ("attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight")


def convert(source: Path, out: Path, mmap: bool) -> Work:
    from safetensors.torch import load_file, save_file

    def work() -> None:
        checkpoint = torch.load(source, mmap=mmap)
        state = checkpoint["model_state_dict"]
        if torch.equal(state["lm_head.weight"], state["transformer.wte.weight"]):
            del state["lm_head.weight"]
        tensors = {name: value.T.contiguous() if name.endswith(TRANSPOSED) else value for name, value in state.items()}
        save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
        (out / "config.json").write_text(json.dumps({"model_type": "gpt2", **checkpoint["config"]}, indent=4))
        written = load_file(out / "model.safetensors")
        assert written.keys() == tensors.keys() and all(torch.equal(written[name], tensors[name]) for name in tensors)

    return work


def inspect(source: Path, out: Path, mmap: bool) -> Work:
    def tensors(value: Any, path: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield {"path": ".".join(path), "shape": list(value.shape)}
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from tensors(item, (*path, str(key)))

    def work() -> None:
        (out / "report.json").write_text(json.dumps({"tensors": list(tensors(torch.load(source, mmap=mmap), ()))}))

    return work


def ghost(source: Path, out: Path, mmap: bool) -> Work:
    def work() -> None:
        state = torch.load(source, mmap=mmap)["optimizer_state_dict"]["state"]
        rows = [
            {"exp_avg_norm": entry["exp_avg"].norm().item(), "exp_avg_sq_mean": entry["exp_avg_sq"].mean().item()}
            for _, entry in sorted(state.items())
        ]
        (out / "report.json").write_text(json.dumps({"ghost": {"per_param": rows}}))

    return work


def merge(source: Path, out: Path, mmap: bool) -> Work:
    """transformers always maps safetensors into memory."""
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    def work() -> None:
        base = LlamaForCausalLM.from_pretrained(source / "base", dtype=torch.bfloat16)
        PeftModel.from_pretrained(base, source / "adapter").merge_and_unload().save_pretrained(out)

    return work


if __name__ == "__main__":
    job = {"convert": convert, "inspect": inspect, "ghost": ghost, "merge": merge}[sys.argv[1]]
    run = job(Path(sys.argv[2]), Path(sys.argv[3]), "--mmap" in sys.argv)
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)
