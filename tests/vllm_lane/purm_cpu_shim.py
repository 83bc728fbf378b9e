"""A vLLM plugin that lets its CPU back end take OpenRLHF's weight updates. A GPU needs none of it."""

from unittest.mock import patch

import torch


def register():
    from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap
    from vllm.model_executor.layers import utils

    # vLLM would repack each linear layer's weights, and no update would reach them.
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
    update_weight, empty = WorkerWrap.update_weight, torch.empty

    def on_the_cpu(*args, **kwargs):
        with (
            patch("torch.cuda.current_stream"),
            patch("torch.empty", lambda *a, **k: empty(*a, **k | {"device": "cpu"})),
        ):
            update_weight(*args, **kwargs)

    WorkerWrap.update_weight = on_the_cpu
