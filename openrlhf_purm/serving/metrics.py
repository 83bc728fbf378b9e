"""What `GET /metrics` tells Prometheus."""

import math
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, Summary

from openrlhf_purm.serving.queue import Queue

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 90, 180)
"""OpenRLHF gives up on a request after 180 seconds."""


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
        self.figures = Summary("purm_figure", "The figures in `extra_logs`", ["name"], registry=registry)

    def count(self, reply: dict[str, Any]) -> None:
        logs = reply["extra_logs"]
        self.samples.inc(len(reply["rewards"]))
        self.cut.inc(sum(map(any, zip(logs["prompt_cut"], logs["response_cut"], strict=True))))
        for name, values in logs.items():
            figure = self.figures.labels(name)
            for value in values:
                if math.isnan(value):
                    self.gaps.inc()
                else:
                    figure.observe(value)
