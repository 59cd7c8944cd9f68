"""Real Lightning runs for the families health and interrupted."""

import logging
from collections.abc import Callable
from typing import Any

import lightning
import torch
from common import Case, Family, adamw
from lightning.pytorch.callbacks import Callback, EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

BATCHES = 5
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Module(lightning.LightningModule):
    """Trains one network, or one for each of several optimizers, and notes how its first update was made."""

    def __init__(self, configure: Callable[[Any], Any], network: Callable[[], nn.Module] = lambda: nn.Linear(3, 1), networks: int = 1) -> None:
        super().__init__()
        self.configure, self.nets = configure, nn.ModuleList(network() for _ in range(networks))
        self.automatic_optimization = networks == 1
        self.first: dict[str, Any] = {}

    def configure_optimizers(self) -> Any:
        return self.configure(self)

    def training_step(self, x: Tensor) -> Tensor | None:
        losses = [(net(x).float() - x[:, :1]).square().mean() for net in self.nets]
        if self.automatic_optimization:
            return losses[0]
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        for scheduler in self.lr_schedulers():
            scheduler.step()
        return None

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.first = self.first or {"trainer_step": self.global_step, "epoch": self.current_epoch, "next_lr": optimizer.param_groups[0]["lr"]}


def fit(module: Module, start: str | None = None, **settings: Any) -> lightning.Trainer:
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False, **settings)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(4 * BATCHES, 3), 4), ckpt_path=start, weights_only=False)
    return trainer


class Save(Callback):
    """Saves in the third epoch, after a batch or else at its end. ModelCheckpoint does the same, but records paths."""

    def __init__(self, path: str, batch: int | None) -> None:
        self.path, self.batch = path, batch

    def on_train_batch_end(self, trainer: lightning.Trainer, _module: Module, _outputs: Any, _batch: Tensor, index: int) -> None:
        if (trainer.current_epoch, index) == (2, self.batch):
            trainer.save_checkpoint(self.path)

    def on_train_epoch_end(self, trainer: lightning.Trainer, _module: Module) -> None:
        if (trainer.current_epoch, self.batch) == (2, None):
            trainer.save_checkpoint(self.path)


def interrupt(case: Case, about: str, configure: Callable[[Any], Any], findings: list[str], *, batch: int | None = None, networks: int = 1,
              agree: bool | None = True, restores: tuple[str, ...] = ("scheduler",), settings: Callable[[], dict[str, Any]] = dict) -> None:
    """The expected figures are those of the first update after Lightning has resumed."""
    path, first = str(case.path("last.ckpt")), settings()
    fit(Module(configure, networks=networks), max_epochs=5, **first | {"callbacks": [*first.get("callbacks", []), Save(path, batch)]})
    module = Module(configure, networks=networks)
    fit(module, path, max_epochs=5, **settings())
    full = {"ok": True, "restores": ["weights", "progress", "optimizer", *restores], "step": module.first["trainer_step"], "skip_samples": None}
    case.expect(about, "resume", ["last.ckpt"], resume={"full": full, "agree": agree}, figures=module.first, findings=findings)


def decaying(**rhythm: Any) -> Callable[[Module], dict[str, Any]]:
    def configure(module: Module) -> dict[str, Any]:
        optimizer = adamw(module)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), **rhythm}}

    return configure


def pair(second: type[Optimizer]) -> Callable[[Module], Any]:
    def configure(module: Module) -> Any:
        optimizers = [adamw(module.nets[0]), second(module.nets[1].parameters(), lr=0.01)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in reversed(optimizers)]

    return configure


def resumed(new: Family) -> None:
    def float16() -> dict[str, Any]:
        return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))]}

    interrupt(new("lightning"), "Accumulation, and a scheduler that steps once an epoch.", decaying(), ["scheduler-per-epoch"],
              settings=lambda: {"accumulate_grad_batches": 2})
    interrupt(new("lightning-float16"), "Saved within an epoch; the scaler has skipped updates.", decaying(interval="step"), ["steps-skipped"],
              batch=1, restores=("scheduler", "scaler"), settings=float16)
    interrupt(new("lightning-frequency"), "Saved after an epoch's last batch; the scheduler steps every other update.",
              decaying(interval="step", frequency=2), ["scheduler-not-compared"], batch=BATCHES - 1)
    interrupt(new("lightning-two-optimizers"), "global_step counts both, and their schedulers are listed in reverse.", pair(torch.optim.Adam), [], networks=2)
    interrupt(new("lightning-adam-and-sgd"), "global_step counts both, but SGD keeps no count.", pair(torch.optim.SGD), [], networks=2)
    interrupt(new("lightning-ema"), "state_dict holds the averaged weights.", adamw, [], restores=(),
              settings=lambda: {"callbacks": [EMAWeightAveraging(decay=0.5)]})
    interrupt(new("lightning-swa"), "Stochastic weight averaging has put in its own scheduler.", decaying(), ["scheduler-not-compared"], batch=1,
              settings=lambda: {"callbacks": [StochasticWeightAveraging(0.001, swa_epoch_start=2, annealing_epochs=3)]})
