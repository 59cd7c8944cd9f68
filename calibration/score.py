"""Print how often each signal is right: python calibration/score.py

A checkpoint was still learning when later training lowered its validation loss by more than 0.25,
and had levelled off when it gained less than 0.1. Those in between are counted but not scored.

The first half of the runs chooses the thresholds and the second half judges them. Drift earns its
place if, on the second half, its balanced accuracy is at least 75% and above that of the step count.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Checkpoint:
    run: int
    step: int
    last: bool
    drift: float
    sway: str
    gain: float

    @property
    def learning(self) -> bool:
        return self.gain > 0.25

    @property
    def levelled(self) -> bool:
        return self.gain < 0.1


Signal = Callable[[Checkpoint], bool]  # true for "still learning"


def load() -> list[Checkpoint]:
    with Path(__file__).with_name("checkpoints.csv").open() as file:
        return [
            Checkpoint(int(r["run"]), int(r["step"]), r["step"] == r["steps"], float(r["drift"]), r["sway"], float(r["loss"]) - float(r["best_later_loss"]))
            for r in csv.DictReader(file)
        ]


def balanced(signal: Signal, points: list[Checkpoint]) -> float:
    caught = [signal(p) for p in points if p.learning]
    spared = [not signal(p) for p in points if p.levelled]
    return (sum(caught) / len(caught) + sum(spared) / len(spared)) / 2


def share(hits: list[bool]) -> str:
    return f"{sum(hits)} of {len(hits)} ({sum(hits) / len(hits):.0%})" if hits else "none"


def table(title: str, signals: dict[str, Signal], points: list[Checkpoint]) -> None:
    scored = [p for p in points if p.learning or p.levelled]
    print(f"\n{title}: {len(scored)} scored, {len(points) - len(scored)} in between\n")
    print("| Signal | Right when it fires | Right when silent | Still learning, caught | Levelled off, left alone | Balanced accuracy |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, fires in signals.items():
        cells = [
            share([p.learning for p in scored if fires(p)]), share([p.levelled for p in scored if not fires(p)]),
            share([fires(p) for p in scored if p.learning]), share([not fires(p) for p in scored if p.levelled]),
        ]
        print(f"| {name} | {' | '.join(cells)} | {balanced(fires, scored):.0%} |")


def main() -> None:
    points = load()
    half = len({p.run for p in points}) // 2
    tuning, held_out = [p for p in points if p.run < half], [p for p in points if p.run >= half]
    drift = max((n / 10 for n in range(5, 51)), key=lambda limit: balanced(lambda p: p.drift > limit, tuning))
    steps = max(range(10, 330, 10), key=lambda limit: balanced(lambda p: p.step < limit, tuning))
    signals: dict[str, Signal] = {
        f"Drift above {drift}": lambda p: p.drift > drift,
        "sway: FAIL": lambda p: p.sway == "FAIL",
        "sway: WARN or FAIL": lambda p: p.sway != "PASS",
        f"Fewer than {steps} steps": lambda p: p.step < steps,
    }
    table("Tuning runs", signals, tuning)
    table("Held-out runs", signals, held_out)
    table("Held-out runs, last checkpoint only", signals, [p for p in held_out if p.last])


if __name__ == "__main__":
    main()
