"""Rarer containers, selections, casts and GPT-2 variants."""

import dataclasses
import math
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from common import Case, Family, State, fingerprints, llama, rezip, save_safetensors, write_json
from formats import CLASSIC, LEGACY, RECENT, Net, convert, expect, of_dtypes, torchscript, trained
from gpt2 import GPTConfig, LinearGPT, expect_export, expect_linear, fit, hf_config
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel


class Outer(nn.Module):
    """A child called "model", a layer under two names, and a tensor that is no weight."""

    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.head = nn.Linear(2, 2)
        self.again = self.head
        self.scale = torch.randn(2)

    def forward(self, x: Tensor) -> Tensor:
        return self.again(self.head(self.model(x))) * self.scale


def repack(path: Path, root: str, *, zip64: bool = False) -> None:
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, 0 if zip64 else zipfile.ZIP64_LIMIT
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(root + name), data)
    zipfile.ZIP64_LIMIT = limit


def big_endian(case: Case) -> None:
    state = of_dtypes(CLASSIC)
    path = case.save(state, "model.pt")
    records = {"byteorder": b"big"}
    for key, tensor in enumerate(state.values()):
        storage = tensor.clone().untyped_storage()
        storage.byteswap(tensor.dtype)
        records[f"data/{key}"] = bytes(storage.tolist())
    rezip(path, records)
    assert fingerprints(torch.load(path)) == fingerprints(state)
    expect(case, "Saved on a big-endian machine.", "model.pt", state)


def containers(new: Family) -> None:
    big_endian(new("big-endian"))
    for name, about, root, zip64 in (("zip64", "Every record has zip64 fields.", "model/", True),
                                     ("deep-root", "Zipped again from two folders up.", "runs/a/model/", False)):
        case, state = new(name), trained().state_dict()
        repack(case.save(state, "model.pt"), root, zip64=zip64)
        expect(case, about, "model.pt", state)
    # The legacy container would quote each class's source code and its path.
    with mock.patch("torch.serialization.get_source_lines_and_file", side_effect=OSError):
        for name, save in (("zip", {}), ("legacy", LEGACY)):
            convert(new(f"{name}-protocol-1"), "A whole module in pickle protocol 1.", trained(), lambda m: m.state_dict(), pickle_protocol=1, **save)
    convert(new("module-with-model-child"), "A module's child called model is no wrapper.", Outer(), lambda m: m.state_dict())
    torchscript(new("torchscript-attributes"), "A tensor attribute is not part of state_dict().", torch.jit.script(Outer()))
    cube = np.random.rand(2, 3, 4).astype(np.float32)
    arrays = {"fortran": np.asfortranarray(cube), "permuted": cube.transpose(1, 0, 2), "swapped": cube.astype(">f8"), "empty": cube[:0]}
    for protocol in (2, 5):
        convert(new(f"numpy-protocol-{protocol}"), "NumPy arrays in every layout; one of text is no tensor.", {**arrays, "text": np.array(["a"])},
                lambda c: {k: torch.from_numpy(c[k].astype(c[k].dtype.newbyteorder("="))) for k in arrays}, pickle_protocol=protocol)
    case, flat = new("deflated-views"), torch.randn(24, 1000).round()
    convert(case, "Views of one deflated storage, last first.", {f"row.{i}": flat[i] for i in reversed(range(24))}, deflate=True)
    case, model = new("safetensors-shards"), llama()
    model.save_pretrained(case.path("model"), max_shard_size=2500)
    expect(case, "safetensors shards and their index.", "model", model.state_dict())
    case, state = new("ema"), {"model": trained().state_dict(), "ema": {"decay": 0.99, "shadow": trained().state_dict()}}
    case.save(state, "model.pt")
    case.expect("The user selects the EMA weights.", "convert", ["model.pt"], options={"select": "ema.shadow"}, tensors=fingerprints(state["ema"]["shadow"]))


def refusals(new: Family) -> None:
    def refuse(name: str, about: str, value: Any, words: list[str]) -> None:
        case = new(name)
        case.save(value, "model.pt")
        case.expect(about, "refuse", ["model.pt"], error_mentions=words)

    one = torch.ones(1)
    refuse("same-name", "Two paths spell the same name.", {"a.b": one, "a": {"b": one + 1}}, ["both be named a.b"])
    refuse("metadata-name", "The header reserves this name.", {"__metadata__": one}, ["__metadata__"])
    refuse("expanded", "Four bytes declare 32 GiB.", {"w": one.expand(2**33)}, ["limit"])
    refuse("sparse-csr", "The compressed sparse layouts are refused too.", {"w": torch.eye(3).to_sparse_csr()}, ["sparse"])
    refuse("quantized-module", "Its weights lie outside its parameters.", torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear}), ["quantized"])

    size = GPTConfig()
    state = LinearGPT(size, mask=True).state_dict()
    config = dataclasses.asdict(size)
    refuse("gpt2-no-heads", "The head count is never guessed.", state, ["--n-head"])
    refuse("gpt2-wrong-config", "The config describes another model.", {"model": state, "config": config | {"n_layer": 3}}, ["n_layer is 3"])
    for name, about, changes, words in (
        ("gpt2-missing-weight", "One matrix is absent.", {"transformer.h.1.mlp.c_fc.weight": None}, ["c_fc.weight is missing"]),
        ("gpt2-missing-bias", "One layer lacks a bias that the other has.", {"transformer.h.0.ln_1.bias": None}, ["ln_1.bias is missing"]),
        ("gpt2-mixed-layout", "One layer is in the other layout.", {"transformer.h.1.attn.c_attn.weight": torch.ones(8, 24)}, ["[8, 24]"]),
        ("gpt2-sliding-window", "The mask is not the causal one.", {"transformer.h.1.attn.bias": torch.ones(1, 1, 16, 16).tril().triu(-4)}, ["causal mask"]),
    ):
        refuse(name, about, {"model": {k: v for k, v in (state | changes).items() if v is not None}, "config": config}, words)


def casts(new: Family) -> None:
    edge = torch.tensor([0.0, -0.0, 1e-8, 6e-8, 65504.0, 65520.0, -1e30, math.inf, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-40])
    for option, dtype in (("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)):
        case = new(f"cast-{option}")
        values = torch.cat([edge, torch.randn(53)])
        state = {"f64": values.double() * (1 + 1e-12), "f32": values, "f16": values.half(), "bf16": values.bfloat16(), "steps": torch.arange(3)}
        case.save(state, "model.pt")
        cast = {k: v.to(dtype) if v.is_floating_point() else v for k, v in state.items()}
        case.expect("Ties, subnormals and overflow, rounded by torch.", "convert", ["model.pt"], options={"dtype": option}, tensors=fingerprints(cast))


def statistics(case: Case) -> None:
    """Every bit pattern of the 8-bit floats, and ordinary values of the rest."""
    state = {name: torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)) for name in RECENT if "float8" in name}
    state |= {name: (torch.randn(9, 7) * 40).abs().to(getattr(torch, name)) for name in CLASSIC + RECENT[:3]}
    state["offset"] = torch.randn(9000).double() + 1e9
    state["spoiled"] = torch.tensor([[1.0, math.nan, 0.0], [-math.inf, math.inf, -2.5]])
    expected = {}
    for name, tensor in state.items():
        values = (tensor.abs() if tensor.is_complex() else tensor).double().flatten()
        finite = values[values.isfinite()]
        expected[name] = {"min": finite.min().item(), "max": finite.max().item(), "mean": finite.mean().item(), "std": finite.std().item(),
                          "nan": int(values.isnan().sum()), "inf": int(values.isinf().sum()), "zeros": int((values == 0).sum())}
    convert(case, "statistics.json holds what torch computes for each tensor.", state)
    write_json(case.path("statistics.json"), expected)
    save_safetensors(state | {'quote"\\\t\x01\x7f<é': torch.ones(1)}, case.path("reference.safetensors"))


def gpt2_variants(new: Family) -> None:
    size = GPTConfig()
    config = dataclasses.asdict(size)

    def model_and_copy(untied: bool = False) -> tuple[LinearGPT, State]:
        model = LinearGPT(size)
        if untied:
            model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        fit(model, 5)
        return model, {key: value.clone() for key, value in model.state_dict().items()}

    case, (model, state) = new("gpt2-untied"), model_and_copy(untied=True)
    case.save({"model": state, "config": config}, "model.pt")
    required = {k: (v.T if v.ndim == 2 and ".h." in k else v) for k, v in state.items()}
    ids = torch.randint(size.vocab_size, (2, 8))
    expect_export(case, "The head differs from the embedding.", "model.pt", required, {},
                  hf_config(size, "gelu_new") | {"tie_word_embeddings": False}, ids, model(ids))

    case, (model, state) = new("gpt2-legacy-nan-loss"), model_and_copy()
    case.save({"model_state_dict": state, "config": config, "val_loss_accum": math.nan, "train_config": None}, "model.pt", **LEGACY)
    expect_linear(case, "No checksums predict the tie, and the loss is NaN.", "model.pt", model,
                  {"val_loss_accum": None, "tie_word_embeddings": True, "eos_token_id": None})

    case, (model, _) = new("gpt2-head-only"), model_and_copy()
    safetensors.torch.save_model(model, case.path("model.safetensors"))
    expect_linear(case, "save_model keeps the tied matrix as lm_head.weight alone.", "model.safetensors", model, {}, options={"n_head": size.n_head})

    case, (model, state) = new("gpt2-extra-tensor"), model_and_copy()
    convert(case, "One tensor more than GPT-2 has, so it is exported unchanged.", {**state, "value_head.weight": torch.randn(1, 8)})

    case = new("gpt2-folder")
    settings = hf_config(size, "relu") | {"n_inner": 12, "layer_norm_epsilon": 1e-3}
    hf = GPT2LMHeadModel(GPT2Config(**settings)).eval()
    hf.save_pretrained(case.path("model"))
    write_json(case.path("model/vocab.json"), {chr(97 + i): i for i in range(26)})
    case.path("model/merges.txt").write_text("#version: 0.2\n")
    expect_export(case, "Its own activation and MLP width, a tokenizer, and token ids outside the vocabulary.", "model",
                  dict(hf.named_parameters()), {}, settings | {"eos_token_id": None}, ids, hf(ids).logits)


def generate(new: Family) -> None:
    containers(new)
    refusals(new)
    casts(new)
    statistics(new("statistics"))
    gpt2_variants(new)
