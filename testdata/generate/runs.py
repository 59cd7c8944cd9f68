"""The training state of trainers with a layout of their own. nanochat's is written by its own code, which has to be importable.

`moments` has the fingerprints of the optimizer's state under NAME.KEY, and `findings` the codes that resume should give.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from common import Case, Family, adamw, fingerprints, llama, lm_loss, save_safetensors, tokens, train
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

RANKS = 2


def worker(rank: int, job: Callable[[int], dict[str, Any]], folder: str, number: int) -> None:
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(number)
    expected = job(rank)
    if rank == 0:
        Path("expected").write_text(json.dumps(expected))
    dist.barrier()


def on_ranks(case: Case, about: str, job: Callable[[int], dict[str, Any]], inputs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(worker, (job, folder, torch.initial_seed()), RANKS, start_method="fork")
        shutil.copytree(Path(folder, "out"), case.folder, dirs_exist_ok=True)
        case.expect(about, "resume", inputs, **json.loads(Path(folder, "expected").read_text()))


def from_all_ranks(own: Tensor) -> Tensor:
    pieces = [torch.empty_like(own) for _ in range(RANKS)]
    dist.all_gather(pieces, own)
    return torch.cat(pieces)


def at_once(collective: Callable[..., Any]) -> Callable[..., Any]:
    """gloo has no futures for the collectives that nanochat starts, so they are finished before they return."""

    def run(*args: Any, **options: Any) -> SimpleNamespace:
        collective(*args, **options | {"async_op": False})
        return SimpleNamespace(get_future=lambda: SimpleNamespace(wait=lambda: None))

    return run


def nanochat(rank: int) -> dict[str, Any]:
    from nanochat.checkpoint_manager import save_checkpoint
    from nanochat.gpt import GPT, GPTConfig

    for name in ("all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"):
        setattr(dist, name, at_once(getattr(dist, name)))
    config = GPTConfig(sequence_len=8, vocab_size=64, n_layer=1, n_head=2, n_kv_head=2, n_embd=24, window_pattern="L")
    model = GPT(config)
    model.init_weights()
    optimizer = model.setup_optimizer()
    torch.manual_seed(rank)
    for _ in range(4):
        ids = tokens(2, vocab=64)
        model(ids, ids).backward()
        optimizer.step()
        model.zero_grad()
    meta = {"step": 4, "model_config": vars(config), "device_batch_size": 2, "max_seq_len": 8, "total_batch_size": RANKS * 2 * 8}
    os.makedirs("out/run", exist_ok=True)
    save_checkpoint("out/run", 4, model.state_dict(), optimizer.state_dict(), meta, rank=rank)
    names, moments = {p: name for name, p in model.named_parameters()}, {}
    for group in optimizer.param_groups:
        for i, p in enumerate(group["params"]):
            if group["kind"] == "muon":
                moments[f"{names[p]}.momentum_buffer"] = from_all_ranks(optimizer.state[group["params"][0]]["momentum_buffer"])[i]
            else:
                own = optimizer.state[p]["exp_avg"]
                moments[f"{names[p]}.exp_avg"] = own if own.shape == p.shape else from_all_ranks(own)
    full = {"ok": True, "step": 4, "skip_samples": 4 * RANKS * 2}
    return {"resume": {"layout": "nanochat", "full": full, "agree": True}, "moments": fingerprints(moments), "findings": []}


def verl(rank: int) -> dict[str, Any]:
    model = llama(layers=1)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (RANKS,)))
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    for _ in range(3):
        train(model, 2, optimizer=optimizer)
        scheduler.step()
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    folder = Path("out/global_step_3/actor")
    folder.mkdir(parents=True, exist_ok=True)
    extra = {"lr_scheduler": scheduler.state_dict(), "rng": rng}
    for kind, state in {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": extra}.items():
        torch.save(state, folder / f"{kind}_world_size_{RANKS}_rank_{rank}.pt")
    if rank == 0:
        torch.save({"_snapshot": {"_snapshot_step": 3}, "_steps_since_snapshot": 0}, folder.parent / "data.pt")
    return {"resume": {"layout": "verl", "full": {"ok": True, "step": 3}, "agree": True}, "findings": []}


def moments_of(model: nn.Module, state_of: Callable[[str, Tensor], dict[str, Tensor]]) -> dict[str, Any]:
    return fingerprints({f"{name}.exp_avg": state_of(name, p)["exp_avg"] for name, p in model.named_parameters()})


def torchtune(new: Family) -> None:
    progress = {"seed": 1, "epochs_run": 1, "total_epochs": 3, "max_steps_per_epoch": None}
    case, model = new("torchtune"), llama(layers=1)
    optimizer = train(model, 4)
    save_safetensors(model.state_dict(), case.path("run/epoch_0/model-00001-of-00001.safetensors"))
    case.save({"optimizer": optimizer.state_dict(), **progress}, "run/recipe_state/recipe_state.pt")
    case.expect("An imitation of torchtune 0.6, which records the epoch and no step, in a folder beside the weights.", "resume", ["run"],
                resume={"layout": "torchtune", "full": {"ok": True, "step": None}}, findings=[])

    case, model = new("torchtune-in-backward"), llama(layers=1)
    each = {name: torch.optim.AdamW([p], lr=0.02) for name, p in model.named_parameters()}
    for _ in range(4):
        lm_loss(model).backward()
        for optimizer in each.values():
            optimizer.step()
            optimizer.zero_grad()
    save_safetensors(model.state_dict(), case.path("epoch_0/model-00001-of-00001.safetensors"))
    states = {name: optimizer.state_dict() for name, optimizer in each.items()}
    case.save({"optimizer": states, **progress, "steps_run": 4, "dataloader": {"_num_yielded": 4}}, "epoch_0/recipe_state.pt")
    case.expect("An imitation of torchtune with optimizer_in_bwd: each parameter has an optimizer.", "resume", ["epoch_0"],
                resume={"layout": "torchtune", "full": {"ok": True, "step": 4}, "agree": True}, findings=[],
                moments=moments_of(model, lambda name, p: each[name].state[p]))


def unknown(new: Family) -> None:
    case, model = new("unknown-forms"), llama(layers=1)
    optimizer = train(model, 4)
    firsts = [state["exp_avg"] for state in optimizer.state.values()]
    case.save({"model": model.state_dict(), "optimizer": {"m": firsts}, "loop": {"n_updates": 4, "warmup_steps": 2}}, "last.pt")
    case.expect("A loop with an optimizer and a counter of its own making: neither is missing.", "resume", ["last.pt"],
                resume={"full": {"ok": False, "undecided": True}}, findings=["state-not-read"])

    case, model = new("partly-known"), llama(layers=1)
    optimizer = train(model, 4)
    masters = [p.detach().double() for p in model.parameters()]
    case.save({"model": model.state_dict(), "iteration": 4, "optimizer": {"optimizer": optimizer.state_dict(), "main": masters}}, "last.pt")
    case.expect("A wrapper keeps master weights beside the optimizer that it wraps.", "resume", ["last.pt"],
                resume={"full": {"ok": True, "step": 4}}, findings=["state-not-read"])


def generate(new: Family) -> None:
    about = "Written by karpathy/nanochat 92d63d4's model, optimizer and saver, on two ranks."
    on_ranks(new("nanochat-two-ranks"), about, nanochat, ["run"])
    on_ranks(new("verl"), "An imitation of verl's files, from a real FSDP2 run with two updates in each step.", verl, ["global_step_3"])
    torchtune(new)
    unknown(new)
