"""Real 4-rank runs over gloo on the loopback interface: meshes, placements and checkpoint layouts.

Expected values come from full_tensor(), or from the tensor before it was split.
"""

import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import Case, Family, adamw, fingerprints, llama, train, with_lora
from lora import summary
from sharded import gathered
from torch import nn
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FlatParameter, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

RANKS = range(4)


class Deflate(StreamTransformExtension):
    """Compresses each piece, as torch's zstd extension does, without needing that library."""

    @staticmethod
    def registry_name() -> str:
        return "stream.deflate"

    @staticmethod
    def from_descriptor(version: str) -> "Deflate":
        return Deflate()

    def get_descriptor(self) -> str:
        return "stream.deflate/1"

    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        class Writer(io.BytesIO):
            def close(self) -> None:
                if not self.closed:
                    output.write(zlib.compress(self.getvalue()))
                super().close()

        return Writer()

    def transform_from(self, input: IO[bytes]) -> IO[bytes]:
        return io.BytesIO(zlib.decompress(input.read()))


def save(value: Any, name: str) -> None:
    torch.save(value, f"{name}_rank_{dist.get_rank()}.pt")


def placements(mesh: DeviceMesh) -> dict[str, Any]:
    line = init_device_mesh("cpu", (4,))
    shuffled = DeviceMesh("cpu", [[0, 2], [1, 3]])
    layouts = {
        "rows_columns": ((5, 7), mesh, [Shard(0), Shard(1)]),
        "columns_rows": ((5, 7), mesh, [Shard(1), Shard(0)]),
        "rows_twice": ((5, 3), mesh, [Shard(0), Shard(0)]),
        "middle_last": ((2, 3, 5), mesh, [Shard(1), Shard(-1)]),
        "one_row": ((1, 3), mesh, [Shard(0), Shard(0)]),
        "empty": ((0, 3), mesh, [Shard(0), Replicate()]),
        "scalar": ((), mesh, [Replicate(), Replicate()]),
        "outer": ((3, 2), mesh["outer"], [Shard(0)]),
        "inner": ((3, 3), mesh["inner"], [Shard(1)]),
        "line": ((5, 2), line, [Shard(0)]),
        "shuffled": ((3, 5), shuffled, [Shard(0), Shard(1)]),
    }
    truth = {name: torch.randn(shape) for name, (shape, _, _) in layouts.items()}
    state = {name: distribute_tensor(truth[name], on, how) for name, (_, on, how) in layouts.items()}
    state["line"] = nn.Parameter(state["line"])
    save(state, "placements")
    dcp.save(state, checkpoint_id="placements")
    dcp.save(state, checkpoint_id="uncoordinated", use_collectives=False)

    strided = {"weight": distribute_tensor(torch.randn(2, 8), mesh, [_StridedShard(1, split_factor=2), Shard(1)], src_data_rank=None)}
    save(strided, "strided")
    save({"weight": distribute_tensor(torch.randn(12), line, [_StridedShard(0, split_factor=3)], src_data_rank=None)}, "interleaved")
    small = {"rows_columns": state["rows_columns"]}
    dcp.save(small, storage_writer=dcp.FileSystemWriter("compressed", _extensions=[Deflate()]))
    dcp.save(small, storage_writer=dcp.FileSystemWriter("safetensors", serialization_format=SerializationFormat.SAFETENSORS))
    values = {"step": 7, "name": "run", "betas": (0.9, 0.95), "groups": [{"lr": 0.5}, {"lr": None}], "by_id": {3: torch.ones(1)}}
    dcp.save({"model": small, **values}, checkpoint_id="values")
    return {"placements": truth, "strided": gathered(strided), "small": gathered(small)}


def oddities(mesh: DeviceMesh) -> dict[str, Any]:
    rank = dist.get_rank()
    save({"sum": DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0), Partial()])}, "partial")
    save({"flat": FlatParameter(torch.randn(6) + rank)}, "flat")
    save({"weight": DTensor.from_local(torch.ones(1 + rank // 2, 2), mesh, [Shard(0), Replicate()], shape=(3, 2), stride=(2, 1))}, "ragged")
    drifted = {
        "weight": DTensor.from_local(torch.randn(2, 3) + (rank == 3), mesh, [Replicate(), Shard(0)]),
        "running_mean": torch.full((3,), float(rank)),
        "agreed": torch.randn(2),
    }
    save({"model": drifted, "seed": rank, "step": 3}, "drifted")
    whole = torch.randn(7, 3)
    legacy = {"weight": _shard_tensor(whole, ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in RANKS]))}
    save(legacy, "sharded_tensor")
    return {"drifted": gathered(drifted), "sharded_tensor": {"weight": whole}}


def tensor_parallel(mesh: DeviceMesh) -> dict[str, Any]:
    truth = {}
    for name, hidden in (("parallel", 8), ("parallel_uneven", 6)):
        model = nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, 5))
        truth[name] = {key: value.clone() for key, value in model.state_dict().items()}
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["outer"])
        save(model.state_dict(), name)
        dcp.save(model.state_dict(), checkpoint_id=name)
    return truth


def pipeline(mesh: DeviceMesh) -> dict[str, Any]:
    """Each row of the mesh holds other layers."""
    truth = {f"layers.{stage}.weight": torch.randn(3, 2) for stage in range(2)}
    name = f"layers.{mesh.get_local_rank('outer')}.weight"
    save({name: distribute_tensor(truth[name], mesh["inner"], [Shard(0)])}, "stage")
    return {"stage": truth}


def hybrid(mesh: DeviceMesh) -> dict[str, Any]:
    model = with_lora(llama(layers=1), r=3)
    fully_shard(model, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    optimizer = train(model, 4, optimizer=adamw(model))
    save(model.state_dict(), "model")
    save(optimizer.state_dict(), "optim")
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights}, checkpoint_id="checkpoint/pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id="checkpoint/optimizer_0")
    if dist.get_rank() == 0:
        torch.save(torch.optim.lr_scheduler.StepLR(adamw(model), 2).state_dict(), "checkpoint/scheduler.bin")
    full = gathered(model.state_dict())
    state = optimizer.state_dict()
    return {
        "model": full,
        "adapter": {name: full[name] for name, p in model.named_parameters() if p.requires_grad},
        "optim": {**state, "state": {key: gathered(entry) for key, entry in state["state"].items()}},
    }


def layouts(mesh: DeviceMesh) -> dict[str, Any]:
    """An adapter on a tied head, saved in the ways that trainers use."""
    model = with_lora(llama(layers=1, width=4, tie_word_embeddings=True), target_modules=["q_proj", "lm_head"])
    fully_shard(model, mesh=mesh)
    optimizer = train(model, 2)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id="app")
    dcp.save({**weights, "optimizer": moments}, checkpoint_id="unwrapped")
    dcp.save(get_model_state_dict(model, options=StateDictOptions(ignore_frozen_params=True)), checkpoint_id="trainable")
    rows = {"weight": distribute_tensor(torch.randn(4, 2), mesh, [Shard(0), Shard(0)])}
    dcp.save(rows, storage_writer=dcp.HuggingFaceStorageWriter("slices", save_distributed=True))
    return {"tied": peft.get_peft_model_state_dict(model, gathered(weights), save_embedding_layers=False)}


def worker(rank: int, folder: str) -> None:
    os.chdir(folder)  # The checkpoint metadata records its own path, so that path has to be relative.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=len(RANKS))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    truth: dict[str, Any] = {}
    steps: list[Callable[[DeviceMesh], dict[str, Any]]] = [placements, oddities, tensor_parallel, pipeline, hybrid, layouts]
    for number, step in enumerate(steps):
        torch.manual_seed(number)
        truth |= step(mesh)
    if rank == 0:
        torch.save(truth, "truth.pt")
    dist.barrier()
    dist.destroy_process_group()


def ranks(stem: str) -> list[str]:
    return [f"{stem}_rank_{rank}.pt" for rank in RANKS]


def generate(new: Family) -> None:
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    torch.multiprocessing.spawn(worker, (str(folder),), nprocs=len(RANKS))
    truth = torch.load(folder / "truth.pt")

    def copy(case: Case, names: list[str], into: str = "") -> list[str]:
        for name in names:
            (shutil.copytree if (folder / name).is_dir() else shutil.copy)(folder / name, case.path(into + name))
        return names

    def convert(name: str, about: str, names: list[str], key: str) -> None:
        case = new(name)
        case.expect(about, "convert", copy(case, names), tensors=fingerprints(truth[key]))

    def refuse(name: str, about: str, names: list[str], mention: str) -> None:
        case = new(name)
        case.expect(about, "refuse", copy(case, names), error_mentions=[mention])

    convert("placements", "2-D meshes, sub-meshes, uneven and empty shards.", ranks("placements")[::-1], "placements")
    convert("placements-dcp", "The same tensors as a distributed checkpoint.", ["placements"], "placements")
    convert("uncoordinated-dcp", "Saved without collectives: one metadata file per rank.", ["uncoordinated"], "placements")
    convert("strided", "Columns cut by the inner dimension of the mesh first.", ranks("strided"), "strided")
    convert("parallel", "FSDP over tensor parallel.", ranks("parallel"), "parallel")
    convert("parallel-dcp", "FSDP over tensor parallel, as a distributed checkpoint.", ["parallel"], "parallel")
    convert("parallel-uneven", "FSDP over tensor parallel; 6 rows split 2 + 1 + 2 + 1.", ranks("parallel_uneven"), "parallel_uneven")
    convert("parallel-uneven-dcp", "The same as a distributed checkpoint.", ["parallel_uneven"], "parallel_uneven")
    convert("pipeline", "Two stages hold different layers, each sharded over two ranks.", ranks("stage"), "stage")
    convert("drifted", "Copies that differ between ranks; the lowest rank's are kept.", ranks("drifted")[::-1], "drifted")
    convert("sharded-tensor", "ShardedTensor, which FSDP1's sharded state dicts hold.", ranks("sharded_tensor"), "sharded_tensor")
    convert("values-dcp", "Numbers, strings and lists beside the model.", ["values"], "small")
    convert("accelerate-dcp", "HSDP with LoRA and AdamW, in the two folders that accelerate uses.", ["checkpoint"], "model")
    refuse("partial", "A sum that was never reduced.", ranks("partial"), "partial")
    refuse("interleaved", "A strided shard that leaves each rank with three slices.", ranks("interleaved"), "strided")
    refuse("flat", "FSDP1's flat parameter.", ranks("flat")[:1], "flat parameter")
    refuse("ragged", "Local shards of 1 + 2 rows where the placement says 2 + 1.", ranks("ragged"), "placement")
    refuse("compressed-dcp", "Pieces written through a stream transform.", ["compressed"], "stream.deflate")
    refuse("safetensors-dcp", "Pieces written in the safetensors format.", ["safetensors"], "safetensors")
    refuse("slices", "HuggingFaceStorageWriter's files, which look like whole tensors.", ["slices"], "slices from")

    for name, about in (("app", "As in PyTorch's tutorial."), ("unwrapped", "The optimizer lies among the weights, as in torchtitan.")):
        case = new(f"{name}-dcp")
        case.expect(about, "lora-extract", copy(case, [name]), options={"names": "peft", "alpha": 6}, tensors=fingerprints(truth["tied"]))
    case = new("trainable-dcp")
    case.expect("Without frozen weights, but for the tied head's.", "lora-verify", copy(case, ["trainable"]), lora=summary(truth["tied"]))

    case = new("hybrid")
    copy(case, ranks("model") + ranks("optim"), "run/")
    case.save({"model": truth["model"], "optimizer": truth["optim"]}, "gathered.pt")
    adapter = truth["adapter"]
    about = "HSDP with LoRA: model and optimizer files of four ranks in one folder. gathered.pt holds their full tensors."
    case.expect(about, "lora-extract", ["run"], lora=summary(adapter), tensors=fingerprints(adapter))
