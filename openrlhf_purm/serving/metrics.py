"""The Prometheus metrics served at `GET /metrics`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, Summary

from openrlhf_purm.serving.queue import Queue

if TYPE_CHECKING:
    from openrlhf_purm.reward.pipeline import Reward

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 90, 180)
"""The latency buckets, in seconds. They end at 180 because OpenRLHF times a request out then."""


class Metrics:
    def __init__(self, ready: Callable[[], bool], queue: Queue) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("purm_ready", "Whether the models have loaded", registry=registry).set_function(ready)
        Gauge("purm_queued_samples", "Samples not yet answered", registry=registry).set_function(lambda: queue.samples)
        self.requests = Counter("purm_requests", "Reward requests, by status", ["status"], registry=registry)
        self.seconds = Histogram("purm_request_seconds", "Time to an answer", buckets=_BUCKETS, registry=registry)
        self.samples = Counter("purm_samples", "Samples scored", registry=registry)
        self.cut = Counter("purm_samples_cut", "Samples that were over the length limit", registry=registry)
        self.gaps = Counter("purm_gold_gaps", "Samples that gold failed to score", registry=registry)
        self.figures = Summary(
            "purm_figure", "Each sample's reward and `extra_logs` values", ["name"], registry=registry
        )

    def count(self, rewards: Sequence["Reward"], has_gold: bool) -> None:
        self.samples.inc(len(rewards))
        for reward in rewards:
            self.cut.inc(bool(reward.prompt_cut or reward.response_cut))
            self.gaps.inc(has_gold and reward.gold_reward is None)
            for name, value in reward.figures().items():
                self.figures.labels(name).observe(value)
