"""Models with GPT-2's names whose files show another forward pass, or an unusual one."""

import dataclasses

import transformers as hf
from common import Case, Family, fingerprints, write_json
from formats import convert
from gpt2 import GPTConfig, LinearGPT, expect_linear, fit, hf_config
from torch import nn

SIZE = GPTConfig(n_layer=1)


def bigcode() -> hf.PreTrainedModel:
    return hf.GPTBigCodeForCausalLM(hf.GPTBigCodeConfig(vocab_size=32, n_embd=8, n_layer=1, n_head=2, n_positions=16, multi_query=False))


def pickled(case: Case, about: str, gelu: str, epsilon: float) -> None:
    model = LinearGPT(SIZE, gelu=gelu)
    model.config, model.transformer.h[0].mlp.gelu = SIZE, nn.GELU(gelu)
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = epsilon
    fit(model, 20)
    model.zero_grad()
    case.save(model, "model.pt")
    expect_linear(case, about, "model.pt", model, {"layer_norm_epsilon": epsilon})


def generate(new: Family) -> None:
    convert(new("bigcode-module"), "GPTBigCode without multi-query attention has GPT-2's shapes.", bigcode(), lambda m: m.state_dict())
    model = bigcode()
    convert(new("bigcode-config-dict"), "The same, as a state dict beside its config.",
            {"model": model.state_dict(), "config": model.config.to_dict()}, lambda c: c["model"])

    model = LinearGPT(SIZE, bias=False)
    model.config, block = SIZE, model.transformer.h[0]
    model.transformer.ln_f, block.ln_1, block.ln_2 = (nn.RMSNorm(SIZE.n_embd) for _ in range(3))
    convert(new("rms-norm"), "RMSNorm has the one weight that a LayerNorm without bias has.", model, lambda m: m.state_dict())

    case, state = new("own-code"), LinearGPT(SIZE).state_dict()
    case.save(state, "model/pytorch_model.bin")
    write_json(case.path("model/config.json"), hf_config(SIZE, "gelu_new") | {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}})
    case.path("model/modeling.py").write_text("class Model: ...\n")
    case.expect("The code that loads it expects nn.Linear's layout.", "convert", ["model"], tensors=fingerprints(state))

    pickled(new("exact-gelu"), "The pickled modules record the activation and the epsilon.", "none", 1e-3)
    pickled(new("tanh-gelu"), "nn.GELU with the approximation.", "tanh", 1e-5)

    case, model = new("nanogpt-config"), LinearGPT(SIZE)
    case.save({"model": model.state_dict(), "config": dataclasses.asdict(SIZE) | {"dropout": 0.0, "bias": True}}, "model.pt")
    expect_linear(case, "build-nanogpt's layout with nanoGPT's settings leaves the activation in doubt.", "model.pt", model, {})
