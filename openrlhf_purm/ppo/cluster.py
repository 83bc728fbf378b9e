"""Finds OpenRLHF, and joins a Ray cluster or runs a private one. Ray reads its settings on import, so it is late."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil
import torch

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.plugins import PLUGINS
from openrlhf_purm.ppo import private_copy

log = logging.getLogger(__name__)

_FEWER_GPUS = "Lower --actor.num_gpus_per_node and its like, or share GPUs with --train.colocate_all"
_EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # What OpenRLHF sets when it starts Ray itself.
    "TOKENIZERS_PARALLELISM": "true",
    "NCCL_DEBUG": "WARN",
    "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1",
}
_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray on 127.0.0.1.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_WITHOUT_CUDA = {
    "DS_ACCELERATOR": "cpu",
    "OPENRLHF_VLLM_MODULE": "openrlhf_purm.ppo.engine",
    # The actors take turns, so each gets every core, and gives it up when idle.
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
    "OMP_WAIT_POLICY": "PASSIVE",
    # glibc would hand each step's large tensors back to the kernel, and fault them in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "TQDM_DISABLE": "1",
}


@dataclass(frozen=True)
class Cluster:
    address: str | None
    """None for a private Ray."""
    copy: Path | None
    """The patched OpenRLHF, or None where the released one runs on GPUs."""
    environment: dict[str, str]

    @classmethod
    def prepare(cls, address: str | None) -> "Cluster":
        """Sets this process up so that it can import OpenRLHF."""
        address = address or os.environ.get("RAY_ADDRESS")
        installed = bool(find_spec("openrlhf") and find_spec("vllm"))
        gpus = torch.cuda.is_available() or (address and installed)  # A cluster's head node may have no GPU.
        if gpus:
            require(
                installed,
                'PPO on a GPU needs OpenRLHF and vLLM: pip install ".[gpu]". For the CPU, set CUDA_VISIBLE_DEVICES=""',
            )
            found = version("openrlhf")
            require(
                found == private_copy.VERSION, f"OpenRLHF {found} is installed, and {private_copy.VERSION} is needed"
            )
        copy = None if gpus else private_copy.prepare()
        wanted = _EVERYWHERE | ({} if address else _LOOPBACK) | ({} if gpus else _WITHOUT_CUDA)
        environment = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(environment)
        environment |= {PLUGINS: os.environ[PLUGINS]} if PLUGINS in os.environ else {}
        if copy:
            sys.path.insert(0, str(copy))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")]))
        return cls(address, copy, environment)

    @contextmanager
    def connected(self, gpus: int) -> Iterator[None]:
        """Whatever ends the block, every process that it started has ended too."""
        import ray

        before = set(psutil.Process().children(recursive=True))
        scratch = TemporaryDirectory(prefix="purm-")
        try:
            self._init(gpus, scratch.name)
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            # Ray would wait for the missing GPUs for ever. A cluster that scales itself may yet find them.
            found = ray.cluster_resources().get("GPU", 0)
            require(
                self.address or found >= gpus, f"this run needs {gpus} GPUs, and there are {found:g}. {_FEWER_GPUS}"
            )
            if found < gpus:
                log.warning(f"this run needs {gpus} GPUs, and waits because the cluster has {found:g}. {_FEWER_GPUS}")
            yield
        finally:
            handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
            started = set(psutil.Process().children(recursive=True)) - before
            ray.shutdown()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=3)
            scratch.cleanup()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _init(self, gpus: int, scratch: str) -> None:
        import ray

        if self.address:
            modules = {"py_modules": [str(self.copy / "openrlhf")]} if self.copy else {}
            try:
                ray.init(self.address, runtime_env={"env_vars": self.environment, **modules})
            except ConnectionError as error:
                raise UserError(f"cannot reach the Ray cluster at {self.address}: {error}") from None
            return
        resources = {}
        if self.copy:  # OpenRLHF places its actors by GPU, so Ray hands out GPUs whose numbers no machine has.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(1000 + number) for number in range(gpus))
            os.environ["OPENRLHF_RENDEZVOUS_DIR"] = scratch
            resources = {"num_gpus": gpus, "num_cpus": gpus + 1, "object_store_memory": 2**30}
        # Ray's API server asks the cloud metadata addresses where it runs, even with usage statistics off.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init("local", include_dashboard=False, **resources)
