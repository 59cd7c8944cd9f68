"""Print how often each signal is right: python bench/calibration/score.py

A checkpoint was still learning when later training lowered its validation loss by more than 0.25,
and had levelled off when it gained less than 0.1. Those in between are counted but not scored.

Runs 0 to 23 choose the thresholds. Each claim about drift has a bar, and runs of its own that judge it:

- It tells the two states apart (runs 24 to 47): balanced accuracy of at least 75%, and above the step count's.
- High drift means still learning (runs 48 to 95): right at least 95% of the times that it fires, and
  firing on at most 10% of the checkpoints that had levelled off.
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
    tuning, first, second = ([p for p in points if p.run in runs] for runs in (range(24), range(24, 48), range(48, 96)))
    drift = max((n / 10 for n in range(5, 51)), key=lambda limit: balanced(lambda p: p.drift > limit, tuning))
    steps = max(range(10, 330, 10), key=lambda limit: balanced(lambda p: p.step < limit, tuning))
    signals: dict[str, Signal] = {
        f"Drift above {drift}": lambda p: p.drift > drift,
        "sway: FAIL": lambda p: p.sway == "FAIL",
        "sway: WARN or FAIL": lambda p: p.sway != "PASS",
        f"Fewer than {steps} steps": lambda p: p.step < steps,
    }
    table("Runs 0 to 23, which chose the thresholds", signals, tuning)
    table("Runs 24 to 47", signals, first)
    table("Runs 48 to 95", signals, second)
    table("Runs 24 to 95, last checkpoint only", signals, [p for p in first + second if p.last])


if __name__ == "__main__":
    main()
