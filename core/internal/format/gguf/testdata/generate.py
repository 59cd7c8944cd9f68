"""Records what llama.cpp does, for this package's tests. It needs numpy, gguf, and llama-quantize on the PATH.

weights.gguf holds matrices of several distributions in float16, TYPE.gguf the same as llama-quantize stores
them, and errors.json their squared errors by gguf's decoder. types.json has llama-quantize's choice of types for some models.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

HERE = Path(__file__).parent
Tensors = dict[str, np.ndarray]


def write(path: Path, tensors: Tensors, layers: int = 1, experts: int = 0) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8)
    writer.add_embedding_length(256)
    writer.add_block_count(layers)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(*words: str | Path) -> None:
    subprocess.run(["llama-quantize", *words, "1"], check=True, capture_output=True)


def record_errors() -> None:
    random, shape = np.random.default_rng(0), (16, 256)
    drawn = {
        "normal": random.normal(0, 0.02, shape),
        "uniform": random.uniform(-0.05, 0.05, shape),
        "outliers": random.standard_t(3, shape) * 0.02,
        "positive": random.normal(1, 0.1, shape),
        "tiny": random.normal(0, 1e-4, shape),
        "ternary": random.integers(-1, 2, shape) * 0.03,
    }
    weights = {f"{name}.weight": values.astype(np.float16) for name, values in drawn.items()}
    write(HERE / "weights.gguf", weights)
    errors = {}
    for kind in ("q8_0", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"):
        quantize("--pure", HERE / "weights.gguf", HERE / f"{kind}.gguf", kind)
        decoded = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(HERE / f"{kind}.gguf").tensors}
        errors[kind] = {name: float(np.square(values.astype(np.float64) - weights[name]).sum()) for name, values in decoded.items()}
    (HERE / "errors.json").write_text(json.dumps(errors, indent=1) + "\n")


def choices(row: int, layers: int, experts: int, tied: bool, roles: str) -> dict[str, object]:
    names = ["token_embd", *([] if tied else ["output"])]
    names += [f"blk.{layer}.{role}" for layer in range(layers) for role in roles.split()]
    types = {}
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "source.gguf"), Path(scratch, "result.gguf")
        write(source, {f"{name}.weight": np.ones((2, row), np.float32) for name in names}, layers, experts)
        for mix in ("q8_0", "q6_k", "q5_k_m", "q4_k_m"):
            quantize(source, result, mix)
            chosen = {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(result).tensors}
            types[mix] = " ".join(chosen[f"{name}.weight"] for name in names)
    traits = {"layers": layers, "experts": experts, "tied": tied, "is70B": layers == 80}
    return {"row": row, "traits": traits, "names": " ".join(names), "types": types}


if __name__ == "__main__":
    record_errors()
    dense = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"
    sparse = "attn_k attn_v attn_output ffn_gate_inp ffn_up_exps ffn_down_exps"
    models = [
        choices(256, 12, 0, False, dense),
        choices(256, 12, 0, True, "attn_qkv ffn_down"),
        choices(96, 4, 0, True, dense),
        choices(96, 4, 0, False, dense),
        choices(256, 4, 8, False, sparse),
        choices(256, 4, 16, False, sparse),
        choices(256, 80, 0, False, "attn_v"),
    ]
    (HERE / "types.json").write_text(json.dumps(models, indent=1) + "\n")
