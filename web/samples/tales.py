"""The text that the samples learn: very short tales, put together at random from the phrases below."""

import random
from dataclasses import dataclass


@dataclass
class Setting:
    heroes: list[str]
    homes: list[str]
    places: list[str]
    things: list[str]


WOODS = Setting(
    heroes=["fox", "rabbit", "bear", "mouse", "crow", "frog"],
    homes=["under an old tree", "by the river", "deep in the woods"],
    places=["pond", "meadow", "hill", "river"],
    things=["apple", "berry", "feather", "stone"],
)
TOWN = Setting(
    heroes=["baker", "doctor", "clerk", "tailor", "sailor", "judge"],
    homes=["above a shop", "near the station", "in a busy town"],
    places=["market", "bank", "harbour", "station"],
    things=["coin", "letter", "key", "ticket"],
)
TRAITS = ["little", "clever", "quiet", "kind", "hungry"]
LOOKS = ["red", "small", "golden", "strange"]
TIMES = ["One day", "One morning", "One night"]
MOVES = ["went", "walked", "ran"]
ENDINGS = ["They were friends from that day on.", "Then they all went home.", "And they were very happy."]


def tale(setting: Setting) -> str:
    pick = random.choice
    hero, friend = random.sample(setting.heroes, 2)
    return (
        f"Once upon a time there was a {pick(TRAITS)} {hero} who lived {pick(setting.homes)}. "
        f"{pick(TIMES)} {pick(['he', 'she'])} {pick(MOVES)} to the {pick(setting.places)} "
        f"and found a {pick(LOOKS)} {pick(setting.things)}. "
        f"A {pick(TRAITS)} {friend} came to look at it. {pick(ENDINGS)}\n"
    )


def tales(count: int, share_in_woods: float) -> str:
    return "".join(tale(WOODS if random.random() < share_in_woods else TOWN) for _ in range(count))
