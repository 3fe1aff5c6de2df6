"""What passes between a sweep's caller and its host, besides measurements. It needs no torch."""

from typing import NamedTuple

from whymiss.compiles.sweeps.measurements import State
from whymiss.runtime.workers.shipping import Parcel


class SweepRequest(NamedTuple):
    parcel: Parcel
    """The model or its name, and the function that makes its inputs."""
    states: list[State]
    device: str
    dynamic: bool


class Activity(NamedTuple):
    text: str


class OneTime(NamedTuple):
    step: str
    seconds: float


class Machine(NamedTuple):
    facts: dict[str, str]
