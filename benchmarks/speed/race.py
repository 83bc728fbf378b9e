"""Who meets whom, on what. A peer that is not installed is left out, and a plain stand-in for it takes its place."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.client import free_port, over_http
from benchmarks.speed.contest import Entry, Worker, contest, started
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.ppo import steps
from benchmarks.speed.workers import CUDA
from openrlhf_purm import Sample, onednn
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.model.packing import Packing

Rows = Iterator[list[object]]


@dataclass
class Race:
    inputs: Inputs
    render: Renderer
    job: dict[str, Any]
    size: int
    """Prompts in a burst. A training batch has twice as many pairs."""
    file_pairs: int
    responses: int
    rounds: int
    budgets: list[int]
    micro_batches: list[int]
    stock: bool
    """Whether OpenRLHF and our server can run here."""
    vllm: str | None
    compile: bool
    alone: bool
    """Leave the peers out."""

    def _message(self, samples: list[Sample]) -> dict[str, Any]:
        frames = [self.render._frame(sample) for sample in samples]
        return {
            "messages": [[message.as_dict() for message in sample.messages] for sample in samples],
            "texts": list(map(self.render.text, samples)),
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
        return entries[:1] if self.alone else entries

    def serve(self) -> Rows:
        if self.stock:
            ours, gold, theirs = (
                Entry("purm serve", "scoring.our_server", {"port": free_port()}, peer=False),
                Entry("purm serve, with gold", "scoring.our_server", {"port": free_port(), "gold": True}, peer=False),
                Entry("serve_rm", "scoring.stock_server", {"port": free_port()}),
            )
        else:
            ours, gold, theirs = (
                Entry("PenalizedReward", "scoring.our_python", peer=False),
                Entry("PenalizedReward, with gold", "scoring.our_python", {"gold": True}, peer=False),
                Entry("transformers, one at a time", "scoring.transformers", {"budget": 1}),
            )
        run, rounds, burst = over_http if self.stock else Worker.ask, range(self.rounds), self.inputs.burst
        with started(self._entries([ours, gold, theirs]), self.job) as workers:
            shared = [burst(self.size, self.responses) for _ in rounds]
            yield from contest(*self._work(f"{self.responses} responses a prompt", shared), workers, run)
            workers = [worker for worker in workers if worker.entry is not gold]
            unshared, lone = [burst(4 * self.size, 1) for _ in rounds], [burst(1, 1) for _ in range(3 * self.rounds)]
            yield from contest(*self._work("No shared prompts", unshared), workers, run)
            yield from contest(*self._work("A lone request", lone), workers, run)

    def calls(self) -> Rows:
        """The interfaces that get a whole burst in one call."""
        entries = [
            Entry("reward_function in TRL", "scoring.our_trl", peer=False),
            Entry("POST /classify", "scoring.our_classify", {"port": free_port()}, peer=False),
            Entry("TRL's own reward model", "scoring.trl_reward_model"),
            Entry("transformers, sorted", "scoring.transformers", {"budget": self.budgets[-1]}),
        ]
        with started(self._entries(entries), self.job) as workers:
            bursts = [self.inputs.burst(self.size, self.responses) for _ in range(self.rounds)]
            yield from contest(*self._work(f"{self.responses} responses a prompt, in one call", bursts), workers)

    def shell(self) -> Rows:
        """Each round starts a new process, so it includes importing and loading."""
        entries = [
            Entry("purm score", "scoring.our_command", peer=False),
            Entry("A transformers script", "scoring.script", {"budget": self.budgets[-1]}),
        ]
        with started(self._entries(entries), self.job) as workers:
            for title, pairs in {"One pair": 1, "A file": 4 * self.file_pairs}.items():
                files = [self.inputs.pairs(pairs) for _ in range(self.rounds)]
                yield from contest(*self._work(f"{title}, from the shell", files), workers)

    def ppo(self) -> Rows:
        samples = self.inputs.burst((1 + self.rounds) * self.size, 1)
        if self.stock and not CUDA:  # A GPU would have to be shared out among the actors.
            prompts = self._message(samples)["prompts"]
            yield from steps(self.job, prompts, self.size, self.responses)

    def file(self) -> Rows:
        entries = [Entry("PenalizedReward", "scoring.our_python", peer=False)]
        for budget in self.budgets:
            entries.append(Entry(f"transformers, batches of {budget:,}", "scoring.transformers", {"budget": budget}))
        settings = {"budget": self.budgets[-1]}
        if self.compile:
            entries.append(Entry("PenalizedReward, compiled", "scoring.our_python", {"compile": True}, peer=False))
            entries.append(Entry("transformers, compiled", "scoring.transformers", settings | {"compile": True}))
        if onednn.FASTER and not CUDA and self.job["dtype"] == "fp32":  # What is left of our lead where MKL is as fast.
            title = "transformers with our oneDNN layers"
            entries.append(Entry(title, "scoring.transformers", settings | {"onednn": True}, peer=False))
        entries += [Entry("vLLM", "scoring.vllm", python=self.vllm)] if self.vllm else []
        with started(self._entries(entries), self.job) as workers:
            files = [self.inputs.pairs(self.file_pairs) for _ in range(self.rounds)]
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
        peers = {"TRL": "training.trl_trainer"} if find_spec("trl") else {"transformers": "training.plain_trainer"}
        peers |= {"train_rm": "training.stock_trainer"} if self.stock else {}
        entries = [Entry("purm train", "training.our_trainer", peer=False)] + [
            Entry(f"{name}, micro-batches of {pairs}", function, {"pairs": pairs})
            for name, function in peers.items()
            for pairs in self.micro_batches
        ]
        with started(self._entries(entries), self.job | {"lora": lora}) as workers:
            yield from contest(title, [None] * (1 + self.rounds), workers)
