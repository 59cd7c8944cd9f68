"""Do one job the usual way: python routes.py JOB INPUT OUTPUT_FOLDER [--mmap]

Each job imports only what it needs. The last line printed is the seconds that it took after that.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import zero

Work = Callable[[], None]
TRANSPOSED = ("attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight")
# Meta's name, that of transformers, and the dimension along which ranks share it.
LLAMA_LAYER = [
    ("attention.wq", "self_attn.q_proj", 0), ("attention.wk", "self_attn.k_proj", 0), ("attention.wv", "self_attn.v_proj", 0),
    ("attention.wo", "self_attn.o_proj", 1), ("feed_forward.w1", "mlp.gate_proj", 0), ("feed_forward.w2", "mlp.down_proj", 1),
    ("feed_forward.w3", "mlp.up_proj", 0), ("attention_norm", "input_layernorm", None), ("ffn_norm", "post_attention_layernorm", None),
]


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


def plain(source: Path, out: Path, mmap: bool) -> Work:
    from safetensors.torch import load_file, save_file

    def work() -> None:
        tensors = torch.load(source, mmap=mmap)
        save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
        written = load_file(out / "model.safetensors")
        assert written.keys() == tensors.keys() and all(torch.equal(written[name], tensors[name]) for name in tensors)

    return work


def average(source: Path, out: Path, mmap: bool) -> Work:
    from safetensors.torch import load_file, save_file

    def work() -> None:
        states = [torch.load(path, mmap=mmap) for path in sorted(source.glob("*.pt"))]
        means = {}
        for name, first in states[0].items():
            total = first.double()
            for state in states[1:]:
                total += state[name]
            means[name] = total.div_(len(states)).to(first.dtype)
        save_file(means, out / "model.safetensors", metadata={"format": "pt"})
        written = load_file(out / "model.safetensors")
        assert all(torch.equal(written[name], means[name]) for name in means)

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


def ranks(source: Path, out: Path, mmap: bool) -> Work:
    """The steps of transformers' convert_llama_weights_to_hf.py, which its releases do not ship: load every
    rank, join them into a temporary folder layer by layer, load that as a model, and save it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def stage(folder: Path) -> None:
        params = json.loads((source / "params.json").read_text())
        loaded = [torch.load(path, mmap=mmap) for path in sorted(source.glob("consolidated.*.pth"))]

        def join(name: str, dim: int | None) -> torch.Tensor:
            slices = [rank[name + ".weight"] for rank in loaded]
            whole = slices[0].clone() if dim is None else torch.cat(slices, dim)
            if name.endswith((".wq", ".wk")):
                pairs = params["dim"] // params["n_heads"] // 2
                return whole.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
            return whole

        groups = [[("tok_embeddings", "embed_tokens", 0), ("norm", "norm", None)]]
        for i in range(params["n_layers"]):
            groups.append([(f"layers.{i}.{old}", f"layers.{i}.{new}", dim) for old, new, dim in LLAMA_LAYER])
        homes: dict[str, str] = {}
        for i, group in enumerate(groups):
            state = {f"model.{new}.weight": join(old, dim) for old, new, dim in group}
            torch.save(state, folder / f"part-{i}.bin")
            homes |= dict.fromkeys(state, f"part-{i}.bin")
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        LlamaConfig(
            hidden_size=params["dim"], intermediate_size=len(loaded) * len(loaded[0]["layers.0.feed_forward.w1.weight"]),
            num_hidden_layers=params["n_layers"], num_attention_heads=params["n_heads"], num_key_value_heads=params["n_kv_heads"],
            vocab_size=params["vocab_size"], rms_norm_eps=params["norm_eps"], rope_theta=params["rope_theta"], tie_word_embeddings=True,
        ).save_pretrained(folder)

    def work() -> None:
        with tempfile.TemporaryDirectory(dir=out) as folder:
            stage(Path(folder))
            LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(out)

    return work


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (convert, plain, average, inspect, ghost, merge, ranks)} | {"zero": zero.gather}
    run = jobs[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]), "--mmap" in sys.argv)
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)
