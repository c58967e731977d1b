"""Measuring contenders in turn, and printing them side by side."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass
class Row:
    """One piece of work. `values` has "gpupool" and its peers; a name that starts with "(" is no peer."""

    title: str
    unit: str
    """ "s" or "MB", where less is better, or a rate such as "tasks/s"."""
    values: dict[str, float]

    def advantage(self) -> tuple[str, float] | None:
        """The best peer, and how many times better than it gpupool is."""
        peers = {k: v for k, v in self.values.items() if k != "gpupool" and not k.startswith("(")}
        if not peers:
            return None
        if self.unit.endswith("/s"):
            best = max(peers, key=peers.__getitem__)
            return best, self.values["gpupool"] / peers[best]
        best = min(peers, key=peers.__getitem__)
        return best, peers[best] / self.values["gpupool"]

    def _format(self, value: float) -> str:
        if self.unit != "s":
            return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"
        scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
        return f"{value * scale:.3g} {unit}"

    def __str__(self) -> str:
        best = self.advantage()
        ratio = f"  ->  {best[1]:.2f}x {best[0]}" if best else ""
        cells = " | ".join(f"{name} {self._format(value)}" for name, value in self.values.items())
        return f"{self.title}{ratio}\n    {cells}"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int, *, warm_up: int = 1) -> dict[str, float]:
    """Take turns, so that a slow spell on the machine falls on everyone."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(values[warm_up:]) for name, values in samples.items()}
