"""Real DeepSpeed runs on the CPU, over gloo on the loopback interface.

The expected values are asked of the running engine, not read from the files: `master` has the fingerprints of the
float32 weights, and `moments` those of the optimizer's state, under NAME.KEY.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from common import VOCAB, Family, fingerprints, llama, tokens, with_lora
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import PipelineModule
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

STEPS, BATCH, ACCUMULATION = 3, 2, 2
BF16 = {"bf16": {"enabled": True}}


class Net(nn.Module):
    """Has a tie, a frozen weight, buffers, a scalar, and sizes that no number of ranks divides."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.embed = nn.Embedding(VOCAB, 5)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.head = nn.Linear(5, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        self.layers[0].weight.requires_grad_(False)
        self.register_buffer("shift", torch.randn(VOCAB))
        self.register_buffer("seen", torch.tensor(7))

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.gain * self.layers(self.embed(input_ids))) + self.shift
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


def lora() -> nn.Module:
    return with_lora(llama(layers=1))


@dataclass(frozen=True)
class Run:
    about: str
    ranks: int
    zero: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)
    model: Callable[[], nn.Module] = Net
    exclude_frozen: bool = False


def settings(run: Run) -> dict[str, Any]:
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": BATCH, "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": buckets | run.zero, **run.config,
    }


def ask(engine: deepspeed.DeepSpeedEngine) -> dict[str, Any]:
    """What the engine holds. Every rank has to call this."""
    model = engine.module
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # It looks for the moments before later groups have any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    every = dict(model.named_parameters(remove_duplicate=False))
    master, moments = {}, {}
    for name, value in model.state_dict().items():
        p = every.get(name)
        if p is not None and p.requires_grad:
            master[name] = safe_get_full_fp32_param(p)
        else:
            with deepspeed.zero.GatheredParameters([] if p is None else [p]):
                own = (value if p is None else p).detach().clone()
            master[name] = own.float() if own.is_floating_point() else own
    for name, p in model.named_parameters():
        for key in ("exp_avg", "exp_avg_sq") if p.requires_grad else ():
            moments[f"{name}.{key}"] = safe_get_full_optimizer_state(p, key)
    return {"master": fingerprints(master), "moments": fingerprints(moments)}


def loop(run: Run, rank: int) -> dict[str, Any]:
    model = run.model()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == n], "lr": 0.01 * (n + 1)} for n in (2, 1, 0)]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]])
    config = settings(run) | {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(rank)
    for _ in range(STEPS * ACCUMULATION):
        ids = tokens(BATCH)
        engine.backward(engine(input_ids=ids, labels=ids)["loss"])
        engine.step()
    engine.save_checkpoint("run", exclude_frozen_parameters=run.exclude_frozen)
    full = {"ok": True, "step": engine.global_steps, "skip_samples": engine.global_samples, "gradient_accumulation_steps": ACCUMULATION}
    rate = None if run.zero.get("elastic_checkpoint") else engine.get_lr()[0]  # That form does not record it.
    return ask(engine) | {"resume": {"full": full, "agree": True}, "next_lr": rate}


def with_trainer(run: Run, _rank: int) -> dict[str, Any]:
    model = run.model()
    arguments = TrainingArguments(
        output_dir="output", max_steps=STEPS, save_steps=STEPS, per_device_train_batch_size=BATCH, learning_rate=0.02,
        gradient_accumulation_steps=ACCUMULATION, lr_scheduler_type="constant", optim="adamw_torch",
        report_to=[], disable_tqdm=True, remove_unused_columns=False, deepspeed=settings(run),
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens(64)])
    trainer.train()
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.move(f"output/checkpoint-{STEPS}", "run")
    full = {"ok": True, "step": STEPS, "skip_samples": trainer.model_wrapped.global_samples}
    return ask(trainer.model_wrapped) | {"resume": {"full": full, "agree": True}, "next_lr": 0.02}


def save_untrained(run: Run, model: nn.Module, parameters: Any = None) -> None:
    optimizer = torch.optim.AdamW(parameters or model.parameters())
    deepspeed.initialize(model=model, optimizer=optimizer, config=settings(run))[0].save_checkpoint("run")


def pipeline(run: Run, _rank: int) -> dict[str, Any]:
    save_untrained(run, PipelineModule([nn.Linear(3, 3), nn.Linear(3, 3)], num_stages=2, loss_fn=nn.MSELoss()))
    return {"error_mentions": ["pipeline parallelism"]}


def experts(run: Run, _rank: int) -> dict[str, Any]:
    model = nn.Sequential(nn.Linear(3, 3), MoE(3, nn.Linear(3, 3), num_experts=2, ep_size=2))
    save_untrained(run, model, split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"}))
    return {"error_mentions": ["expert parallelism"]}


def tensor_parallel(run: Run, _rank: int) -> dict[str, Any]:
    model = llama(layers=1)
    model.config.num_key_value_heads = 2
    save_untrained(run, type(model)(model.config))
    return {"error_mentions": ["tensor parallelism"]}


STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 6}
RUNS: dict[str, tuple[Callable[[Run, int], dict[str, Any]], Run]] = {
    "stage-1-elastic": (loop, Run("An elastic checkpoint keeps no parameter groups.", 2, {"stage": 1, "elastic_checkpoint": True}, BF16)),
    "stage-1-bf16-optimizer": (loop, Run("With float32 gradients another optimizer saves, which names no stage.", 2, {"stage": 1},
                                         BF16 | {"data_types": {"grad_accum_dtype": "fp32"}})),
    "stage-2": (loop, Run("Float32 on three ranks, with a group that is smaller than its padding.", 3, {"stage": 2})),
    "stage-2-float16": (loop, Run("A loss scale so high that the first update is skipped.", 2, {"stage": 2},
                                  {"fp16": {"enabled": True, "initial_scale_power": 16, "hysteresis": 1}})),
    "stage-3": (loop, Run("Three ranks, and groups that are cut into sub-groups.", 3, STAGE_3 | {"sub_group_size": 20}, BF16)),
    "stage-3-lora": (loop, Run("An adapter, saved without its frozen base.", 2, STAGE_3, BF16, lora, exclude_frozen=True)),
    "trainer": (with_trainer, Run("Trainer saves a model beside DeepSpeed's folder.", 2, {"stage": 2}, {}, lambda: llama(layers=1))),
    "pipeline": (pipeline, Run("Two pipeline stages.", 2, {"stage": 1})),
    "experts": (experts, Run("Two experts on two ranks.", 2, {"stage": 1})),
    "tensor-parallel": (tensor_parallel, Run("Automatic tensor parallelism.", 2, {"stage": 1}, {"tensor_parallel": {"autotp_size": 2}})),
}


def worker(rank: int, name: str, folder: str, number: int) -> None:
    job, run = RUNS[name]
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(run.ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=run.ranks)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for fast kernels, and slow ones will do.
    torch.manual_seed(number)
    expected = job(run, rank)
    if rank == 0:
        Path("expected").write_text(json.dumps(expected))
    dist.barrier()


def generate(new: Family, names: list[str] | None = None) -> None:
    for name in names or RUNS:
        case, run = new(name), RUNS[name][1]
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(worker, (name, folder, torch.initial_seed()), run.ranks, start_method="fork")
            shutil.copytree(Path(folder, "run"), case.path("run"), ignore=shutil.ignore_patterns("*.py", "*.md"))
            expected = json.loads(Path(folder, "expected").read_text())
        job = "refuse" if "error_mentions" in expected else "resume"
        case.expect(f"Written by DeepSpeed {deepspeed.__version__}. {run.about}", job, ["run"], **expected)
