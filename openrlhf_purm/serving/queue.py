"""Limits the bytes and samples that the server holds, per request and over all unanswered requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastapi import HTTPException

from openrlhf_purm.serving.config import Limits

MIB = 2**20


@dataclass
class Queue:
    limits: Limits
    size: int = 0
    samples: int = 0

    @contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        ticket = Ticket(self)
        try:
            yield ticket
        finally:
            self.size -= ticket.size
            self.samples -= ticket.samples


@dataclass
class Ticket:
    """One request's share of the queue."""

    queue: Queue
    size: int = 0
    samples: int = 0

    def add(self, size: int = 0, samples: int = 0) -> None:
        queue, limits = self.queue, self.queue.limits
        if self.size + size > limits.body_mib * MIB:
            raise HTTPException(413, f"the body is over {limits.body_mib} MiB (--limit.body_mib)")
        if self.samples + samples > limits.samples:
            raise HTTPException(413, f"a request may hold at most {limits.samples:,} samples (--limit.samples)")
        if queue.size + size > limits.queued_mib * MIB or queue.samples + samples > limits.queued_samples:
            raise HTTPException(429, "the queue is full (--limit.queued_samples, --limit.queued_mib). Try again")
        for holder in (self, queue):
            holder.size += size
            holder.samples += samples
