"""Finds OpenRLHF, and joins a Ray cluster or runs a private one.

Ray is imported only after its environment variables are set, since it reads them on import.
"""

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
from typing import Any
from unittest.mock import patch

import psutil
import torch

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.logs import NO_TELEMETRY
from openrlhf_purm.memory.gpus import Gpus
from openrlhf_purm.plugins import PLUGINS
from openrlhf_purm.ppo.cpu import private_copy
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.placement import Node
from openrlhf_purm.process import exit_on_sigterm

_EVERYWHERE = NO_TELEMETRY | {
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
    "OPENRLHF_VLLM_MODULE": "openrlhf_purm.ppo.cpu.engine",
    # The actors run one after another, so each may use every core. Idle threads sleep instead of spinning.
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
    "OMP_WAIT_POLICY": "PASSIVE",
    # By default, glibc returns each step's large tensors to the kernel and then page-faults them in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "TQDM_DISABLE": "1",
}


_PASSED_ON = (PLUGINS, "HF_HOME", "HF_HUB_OFFLINE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


def absolute[Name: (str, str | None)](name: Name) -> Name:
    """Makes a local path absolute, because a cluster's workers start in another folder. A hub name is unchanged."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


@dataclass(frozen=True)
class Cluster:
    address: str | None
    """The address of an existing cluster, or None to start a private Ray instance."""
    cuda: bool
    """True if the released OpenRLHF runs on GPUs, and false if the patched copy runs on CPUs."""
    environment: dict[str, str]

    @classmethod
    def prepare(cls, address: str | None) -> "Cluster":
        """Sets this process up so that it can import OpenRLHF."""
        address = address or os.environ.get("RAY_ADDRESS")
        installed = bool(find_spec("openrlhf") and find_spec("vllm") and find_spec("flash_attn"))
        cuda = torch.cuda.is_available() or bool(address and installed)  # A cluster's head node may have no GPU.
        if cuda:
            require(
                installed,
                "PPO on a GPU needs OpenRLHF, vLLM and flash-attn: install the `gpu` extra, as docs/ppo.md shows. "
                'For the CPU, set CUDA_VISIBLE_DEVICES=""',
            )
            check_version(version("openrlhf"))
        wanted = _EVERYWHERE | ({} if address else _LOOPBACK) | ({} if cuda else _WITHOUT_CUDA)
        environment = wanted | {name: os.environ[name] for name in (*wanted, *_PASSED_ON) if name in os.environ}
        if not cuda:
            copy = str(private_copy.prepare())
            sys.path.insert(0, copy)
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [copy, os.environ.get("PYTHONPATH")]))
        os.environ.update(environment)
        return cls(address, cuda, environment)

    def gpus(self, config: PPOConfig) -> Gpus | None:
        """Returns the GPUs to plan memory for. Without a local GPU it returns None, unless the --plan flags
        give some."""
        found = Gpus.find(config.plan, config.dry_run, elsewhere=self.cuda)
        if not (found and self.address) or config.plan.gpus:
            return found
        with self.connected(config, 0):
            counts = [int(node.gpus) for node in self.nodes() if node.gpus and node.cpus]
        return found._replace(nodes=len(counts), per_node=min(counts)) if counts else found

    def private_node(self, config: PPOConfig, gpus: int) -> Node:
        """Returns a private Ray's resources. OpenRLHF places actors by GPU, so a CPU machine declares fake GPUs."""
        require(
            not any(part.labels for part in config.workers.values()), "node_label needs a cluster: give --ray.address"
        )
        return Node(torch.cuda.device_count() if self.cuda else gpus, max(os.cpu_count() or 1, gpus + 1), {})

    def nodes(self) -> list[Node]:
        import ray

        alive = (node for node in ray.nodes() if node["Alive"])
        return [Node(n["Resources"].get("GPU", 0), n["Resources"].get("CPU", 0), n["Labels"]) for n in alive]

    def free_gpus(self) -> float:
        import ray

        return ray.available_resources().get("GPU", 0)

    @contextmanager
    def connected(self, config: PPOConfig, gpus: int) -> Iterator[None]:
        """Connects to Ray for the block. However the block ends, all child processes started in it are ended too."""
        import ray

        before = set(psutil.Process().children(recursive=True))
        scratch = TemporaryDirectory(prefix="purm-")
        try:
            if self.address:
                self._join()
            else:
                self._start(self.private_node(config, gpus), scratch.name)
            exit_on_sigterm()  # Ray has replaced our SIGTERM handler with its own.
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

    def _join(self) -> None:
        import ray

        os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # Ray refuses a variable that `ray job submit` also set.
        try:
            ray.init(self.address, runtime_env={"env_vars": self.environment})
        except ConnectionError as error:
            raise UserError(f"cannot reach the Ray cluster at {self.address}: {error}") from None

    def _start(self, node: Node, scratch: str) -> None:
        import ray

        resources: dict[str, Any] = {}
        if not self.cuda:  # Give Ray fake GPU ids, which no real machine has.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(1000 + number) for number in range(int(node.gpus)))
            os.environ["OPENRLHF_RENDEZVOUS_DIR"] = scratch
            resources = {"num_gpus": node.gpus, "num_cpus": node.gpus + 1, "object_store_memory": 2**30}
        # Skip Ray's API server. It queries cloud metadata addresses even when usage statistics are off.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init("local", include_dashboard=False, **{"num_cpus": node.cpus} | resources)


def check_version(found: str) -> None:
    wanted = private_copy.VERSION
    require(found == wanted, f"OpenRLHF {found} is installed, and {wanted} is needed: pip install openrlhf=={wanted}")
