"""Whole modules and the layouts of trainers, where weights are easy to lose or to take twice."""

import dataclasses
import sys
import types
from typing import Any

import torch
from common import Family
from formats import Net, convert, torchscript, trained
from gpt2 import GPTConfig, LinearGPT, expect_export, expect_linear, fit, hf_config
from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune
from transformers import GPT2Config, GPT2LMHeadModel


class AttributeDict(dict):
    """A dict that is its own __dict__."""

    def __init__(self, **values: Any) -> None:
        super().__init__(values)
        self.__dict__ = self


class Packed(nn.Module):
    """Keeps its weight where state_dict() does not look."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.packed = nn.LayerNorm(4), [torch.randn(4, 4)]

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x) @ self.packed[0]


@dataclasses.dataclass
class Rebuilt:
    value: Tensor

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return Rebuilt, (self.value,)


def omega(name: str, **state: Any) -> Any:
    """An object that pickles as the OmegaConf class of that name does."""
    module, _, member = f"omegaconf.{name}".rpartition(".")
    sys.modules.setdefault("omegaconf", types.ModuleType("omegaconf"))
    members = vars(sys.modules.setdefault(module, types.ModuleType(module)))
    node = members.setdefault(member, type(member, (), {"__module__": module}))()
    vars(node).update(state)
    return node


def omega_config(value: Any, parent: Any = None) -> Any:
    kind = {dict: "dictconfig.DictConfig", list: "listconfig.ListConfig"}.get(type(value), "nodes.AnyNode")
    node = omega(kind, _metadata=omega("base.Metadata", optional=True, flags={}), _parent=parent)
    if isinstance(value, dict):
        node._content = {key: omega_config(child, node) for key, child in value.items()}
    elif isinstance(value, list):
        node._content = [omega_config(child, node) for child in value]
    else:
        node._val = value
    return node


def modules(new: Family) -> None:
    def whole(name: str, about: str, module: nn.Module) -> None:
        convert(new(name), about, module, lambda m: m.state_dict())

    convert(new("compiled-module"), "torch.compile's wrapper passes its module to its constructor.", torch.compile(trained(), backend="eager"),
            lambda m: m._orig_mod.state_dict())
    convert(new("compiled-child"), "Only a part is compiled, and its step goes too.", nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")),
            lambda m: nn.Sequential(m[0]._orig_mod).state_dict())
    graph = torch.fx.symbolic_trace(trained().body)
    for node in graph.graph.nodes:
        node.meta.clear()
    whole("graph-module", "torch.fx passes the module's state to a function.", graph)
    convert(new("constructor-arguments"), "An object that is rebuilt from its tensor.", {"w": Rebuilt(torch.randn(2))}, lambda c: {"w.args.0": c["w"].value})
    whole("derived-weights", "Hooks compute each weight from parameters of other names.", nn.Sequential(
        nn.utils.weight_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4)), prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)))
    whole("recurrent", "An RNN lists its parameters once more, as _flat_weights.", nn.GRU(2, 2))
    whole("weights-outside", "Most of the weights are no part of state_dict().", Packed())
    convert(new("parametrized"), "A parametrized module's state dict.", parametrizations.weight_norm(nn.Linear(2, 2)).state_dict())
    torchscript(new("traced"), "Tracing gives every module a class of its own.", torch.jit.trace(Net().eval(), torch.randn(1, 2, 5, 5)))
    case = new("frozen")
    torchscript(case, "", torch.jit.freeze(torch.jit.script(Net().eval())))
    case.expect("Freezing turns the weights into nameless constants.", "refuse", ["scripted.pt"], error_mentions=["constants"])


def layouts(new: Family) -> None:
    settings = {"lr": 0.001, "model": {"layers": [1, 2], "name": "tiny"}}
    convert(new("omegaconf"), "Lightning with OmegaConf hyperparameters, and a dict subclass.",
            {"state_dict": AttributeDict(**trained().state_dict()), "hyper_parameters": omega_config(settings)}, lambda c: c["state_dict"])
    convert(new("module-and-ema"), "Pickled modules as YOLO saves them.", {"epoch": 3, "model": trained().half(), "ema": trained().half()},
            lambda c: c["model"].state_dict())
    convert(new("other-keys"), "Ints and tuples as keys.", {7: torch.randn(2), ("a", 1): {None: torch.randn(2)}},
            lambda c: {"7": c[7], "('a', 1).None": c["a", 1][None]})
    convert(new("float32-norms"), "Mixed precision keeps the norms in float32.", nn.Sequential(nn.Linear(4, 4).bfloat16(), nn.LayerNorm(4)).state_dict())
    convert(new("layers-named-like-state"), "Layers whose names are those of training state.",
            nn.ModuleDict({"down_sampler": nn.Linear(2, 3), "scaler": nn.LayerNorm(3)}).state_dict())
    model = nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    convert(new("optimizer-inside"), "The wrapper key holds the optimizer too.", {"model": {"net": model.state_dict(), "opt": optimizer.state_dict()}},
            lambda c: {f"net.{k}": v for k, v in c["model"]["net"].items()}
            | {f"opt.state.{i}.momentum_buffer": s["momentum_buffer"] for i, s in c["model"]["opt"]["state"].items()})

    model = trained()
    state, shapes = model.state_dict(), [{name: p.shape for name, p in model.named_parameters()}]
    convert(new("deepspeed-2"), "Up to ZeRO stage 2 the weights are whole.", {"module": state, "param_shapes": shapes, "mp_world_size": 1}, lambda c: c["module"])
    convert(new("deepspeed-slice"), "One slice of a model that is split over two devices.", {"module": state, "mp_world_size": 2}, lambda c: c["module"])
    hollow = state | {name: torch.empty(0) for name in shapes[0]}
    convert(new("hollow"), "A model that was saved while ZeRO stage 3 held its parameters.", hollow)
    case = new("deepspeed-3")
    case.save({"module": hollow, "param_shapes": shapes}, "model.pt")
    case.expect("ZeRO stage 3 saves placeholders.", "refuse", ["model.pt"], error_mentions=["zero_to_fp32"])


def gpt2(new: Family) -> None:
    size = GPTConfig()
    case, model = new("gpt2-odd-settings"), LinearGPT(size)
    fit(model, 5)
    settings = dataclasses.asdict(size) | {"n_head": torch.tensor(size.n_head), "dtype": "bfloat16", "torch_dtype": torch.float16}
    case.save({"model_state_dict": nn.DataParallel(torch.compile(model)).state_dict(), "config": settings, "step": torch.tensor(5), "train_config": {"step": 0}}, "model.pt")
    expect_linear(case, "Two prefixes, numbers as tensors, and the dtype of autocast, which transformers would load the weights in.", "model.pt", model,
                  {"dtype": "float32", "torch_dtype": "float32", "train_config": {"step": 5}})

    case, model = new("gpt2-some-biases"), LinearGPT(size)
    model.transformer.ln_f.bias = None
    case.save({"model": model.state_dict(), "config": dataclasses.asdict(size)}, "model.pt")
    expect_linear(case, "One bias is absent, which may or may not be meant.", "model.pt", model, {})

    case, hf = new("gpt2-whole-module"), GPT2LMHeadModel(GPT2Config(**hf_config(size, "relu"))).eval()
    case.save({"epoch": 1, "model": hf}, "model.pt")
    ids = torch.randint(size.vocab_size, (2, 8))
    expect_export(case, "The heads and the activation are in the pickled module's own config.", "model.pt", dict(hf.named_parameters()), {},
                  hf_config(size, "relu"), ids, hf(ids).logits)

    convert(new("gpt2-in-a-wrapper"), "A LightningModule holds the GPT-2 as self.gpt.",
            {"state_dict": nn.ModuleDict({"gpt": LinearGPT(size)}).state_dict()}, lambda c: c["state_dict"])


def generate(new: Family) -> None:
    modules(new)
    layouts(new)
    gpt2(new)
