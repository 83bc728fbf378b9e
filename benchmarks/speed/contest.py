"""Runs contenders in turn, each in a process of its own, and compares them round by round."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import quote_plus

import numpy as np

from benchmarks.speed.workers import Job


@dataclass(frozen=True)
class Entry:
    title: str
    function: str
    """As `module.name`."""
    settings: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable

    peer: bool = True
    """Whether it is another tool as its users can run it."""


@dataclass(frozen=True)
class Round:
    seconds: float
    memory: float
    """The peak so far, in GiB: of the GPU if there is one."""
    scores: list[float]


class Worker:
    def __init__(self, entry: Entry, job: dict[str, Any]) -> None:
        self.entry, self.log = entry, Path(job["folder"], f"{quote_plus(entry.title)}.log")
        self.offset = Job(**job).offset
        command = [entry.python, "-m", "benchmarks.speed.workers", json.dumps(asdict(entry) | {"job": job})]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)

    def ask(self, message: Any) -> Round:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.entry.title} failed:\n{self.log.read_text()[-3000:]}")
        return Round(**json.loads(line))


@contextmanager
def started(entries: list[Entry], job: dict[str, Any]) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        workers = [Worker(entry, job) for entry in entries]
        for worker in workers:
            stack.callback(worker.process.wait)
            stack.callback(worker.process.kill)
        yield workers


HEADER = ["Work", "Contender", "Seconds", "Times the fastest peer", "Peak GiB", "Largest difference in score"]


def contest(
    work: str, inputs: list[Any], workers: list[Worker], run: Callable[[Worker, Any], Round] = Worker.ask
) -> Iterator[list[object]]:
    """A row for each worker, with medians and ranges. The first input warms them up."""
    rounds = [{worker: run(worker, message) for worker in workers} for message in inputs][1:]
    peers = [worker for worker in workers if worker.entry.peer] or workers
    fastest = min(peers, key=lambda peer: sum(one[peer].seconds for one in rounds))
    for worker in workers:
        seconds = [one[worker].seconds for one in rounds]
        ratios = [one[fastest].seconds / one[worker].seconds for one in rounds]
        gaps = np.concatenate([np.subtract(one[worker].scores, one[workers[0]].scores) for one in rounds])
        yield [
            work,
            worker.entry.title,
            spread(seconds, ".3g"),
            "" if worker is fastest else spread(ratios, ".2f"),
            f"{rounds[-1][worker].memory:.1f}",
            f"{abs(gaps).max():.0e}" if len(gaps) and worker is not workers[0] else "",
        ]


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
