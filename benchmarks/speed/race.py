"""Who meets whom, on what. A peer that is not installed is left out, and a plain stand-in for it takes its place."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.client import free_port, over_http
from benchmarks.speed.contest import Entry, contest, started
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.ppo import waits
from benchmarks.speed.workers import CUDA
from openrlhf_purm import Sample
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.model.packing import Packing

Rows = Iterator[list[object]]


@dataclass
class Race:
    inputs: Inputs
    render: Renderer
    job: dict[str, Any]
    size: int
    """Prompts in a burst. A file has four times as many pairs, and a training batch twice."""
    responses: int
    rounds: int
    micro_batches: list[int]
    stock: bool
    """Whether OpenRLHF and our server can run here."""
    vllm: str | None
    alone: bool
    """Leave the peers out."""

    def _message(self, samples: list[Sample]) -> dict[str, Any]:
        frames = [self.render._frame(sample.prompt) for sample in samples]
        return {
            "messages": [
                [*(m._asdict() for m in s.prompt), {"role": "assistant", "content": s.response}] for s in samples
            ],
            "texts": [sample.response.strip().join(frame) for sample, frame in zip(samples, frames, strict=True)],
            "prompts": [before for before, _ in frames],
        }

    def _work(self, title: str, rounds: list[list[Sample]]) -> tuple[str, list[dict[str, Any]]]:
        """The title says how many tokens a round has, and how many are left once prefixes are shared."""
        ids = [[item.windows[0] for item in self.render(samples)] for samples in rounds]
        tokens = sum(len(sequence) for one in ids for sequence in one)
        shared = sum(Packing.of(one, torch.device("cpu")).input_ids.numel() for one in ids)
        warm_up = self.inputs.pairs(2 * self.size if CUDA else 1)
        counts = f"{tokens / len(ids):,.0f} tokens, {shared / len(ids):,.0f} distinct"
        return f"{title} ({counts})", list(map(self._message, [warm_up, *rounds]))

    def _entries(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry.ours or not self.alone]

    def serve(self) -> Rows:
        if self.stock:
            entries = [
                Entry("purm serve", "our_server", {"port": free_port()}),
                Entry("purm serve, with gold", "our_server", {"port": free_port(), "gold": True}),
                Entry("serve_rm", "stock_server", {"port": free_port()}),
            ]
        else:
            entries = [
                Entry("PenalizedReward", "our_python"),
                Entry("PenalizedReward, with gold", "our_python", {"gold": True}),
                Entry("transformers, one at a time", "transformers", {"budget": 1}),
            ]
        run, rounds, burst = [over_http] * self.stock, range(self.rounds), self.inputs.burst
        with started(self._entries(entries), self.job) as workers:
            shared = [burst(self.size, self.responses) for _ in rounds]
            yield from contest(*self._work(f"{self.responses} responses a prompt", shared), workers, *run)
            del workers[1]
            yield from contest(
                *self._work("No shared prompts", [burst(4 * self.size, 1) for _ in rounds]), workers, *run
            )
            lone = [burst(1, 1) for _ in range(3 * self.rounds)]
            yield from contest(*self._work("A lone request", lone), workers, *run)

    def ppo(self) -> Rows:
        samples = self.inputs.burst(self.rounds * self.size, 1)
        if self.stock and not CUDA:  # A GPU would have to be shared out among the actors.
            prompts = self._message(samples)["prompts"]
            yield from waits(self.job, self.inputs.pairs(4), prompts, self.size, self.responses)

    def file(self) -> Rows:
        entries = [Entry("PenalizedReward", "our_python")]
        entries += [Entry("PenalizedReward, compiled", "our_python", {"compile": True})] * CUDA
        for budget in (16384,) if CUDA else (1024, 2048):
            entries.append(Entry(f"transformers, {budget:,} tokens a batch", "transformers", {"budget": budget}))
        entries += [Entry("vLLM", "vllm", python=self.vllm)] if self.vllm else []
        with started(self._entries(entries), self.job) as workers:
            files = [self.inputs.pairs(4 * self.size) for _ in range(self.rounds)]
            yield from contest(*self._work("A file of pairs", files), workers)

    def train(self) -> Rows:
        return self._train("Training", lora=0)

    def lora(self) -> Rows:
        return self._train("Training with LoRA", lora=16)

    def _train(self, title: str, lora: int) -> Rows:
        samples = self.inputs.pairs(2 * self.size)
        title, (_, message) = self._work(title, [samples])
        texts, ids = message["texts"], [item.windows[0] for item in self.render(samples)]
        rows = [
            {"chosen": texts[n], "rejected": texts[n + 1], "chosen_ids": ids[n], "rejected_ids": ids[n + 1]}
            for n in sorted(range(0, len(ids), 2), key=lambda n: max(len(ids[n]), len(ids[n + 1])))
        ]
        Path(self.job["folder"], "batch.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        peers = {"TRL": "trl_trainer"} if find_spec("trl") else {"transformers": "plain_trainer"}
        peers |= {"train_rm": "stock_trainer"} if self.stock else {}
        entries = [Entry("purm train", "our_trainer")] + [
            Entry(f"{name}, micro-batches of {pairs}", function, {"pairs": pairs})
            for name, function in peers.items()
            for pairs in self.micro_batches
        ]
        with started(self._entries(entries), self.job | {"lora": lora}) as workers:
            yield from contest(title, [None] * (1 + self.rounds), workers)
