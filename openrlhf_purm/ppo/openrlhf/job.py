"""Calls OpenRLHF's `train`, with our workers, executor, actors and trainer in place."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import ray
from openrlhf.cli import train_ppo_ray
from ray.util.placement_group import placement_group

from openrlhf_purm.errors import Paused, UserError
from openrlhf_purm.memory.gpus import Gpus
from openrlhf_purm.ppo.openrlhf import trainers
from openrlhf_purm.ppo.openrlhf.arguments import given, make_plan, read_arguments
from openrlhf_purm.ppo.openrlhf.policy import PolicyActor, ReferenceActor
from openrlhf_purm.ppo.openrlhf.prompts import RunData, read_data
from openrlhf_purm.ppo.openrlhf.refusals import check_flags
from openrlhf_purm.ppo.openrlhf.run_context import RunContext
from openrlhf_purm.ppo.openrlhf.sizes import write_sizes
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.sizing import FLAGS, fitted
from openrlhf_purm.ppo.workers.actors import start_workers


class Job:
    def __init__(self, config: PPOConfig, flags: list[str], cuda: bool, gpus: Gpus | None = None) -> None:
        self._args, self._flags = read_arguments(config, flags, cuda, gpus), flags
        self.plan = make_plan(config, self._args, flags, cuda)
        check_flags(self._args, self.plan, cuda)

    def fit_on(self, gpus: Gpus) -> None:
        """Chooses the memory-saving settings that the user has not set."""
        self.plan = fitted(self.plan, gpus, [name for name, flag in FLAGS.items() if given(flag, self._flags)])
        write_sizes(self._args, self.plan.sizes)

    def read_data(self) -> RunData:
        """Reads the prompts. Loading the policy's tokenizer may run its code, so call `preflight.check` first."""
        return read_data(self._args, self.plan.config.penalty.reference)

    def train(self, data: RunData, once_loaded: Callable[[], None]) -> None:
        """Calls `once_loaded` when the reward models and gold are ready, before OpenRLHF writes anything."""
        args, plan, config = self._args, self.plan, self.plan.config
        args.data.contents, args.ckpt.load_enable = ray.put(data), bool(plan.resumes_from)
        groups: list[Any] = []
        create_vllm_engines = train_ppo_ray.create_vllm_engines
        # Start the workers that need their own GPUs first, before OpenRLHF can take the GPUs on their nodes.
        parts = list(config.workers.values())
        sharing = [part for part in parts if plan.colocate_all and part.joins_group]
        workers = {part: start_workers(part) for part in parts if part not in sharing}
        ray.get([worker.__ray_ready__.remote() for started in workers.values() for worker in started])
        # OpenRLHF loads the executor from a file. This package's path may differ between nodes, so write a stub that
        # imports it.
        executor = plan.folder / ".executor.py"
        executor.write_text("from openrlhf_purm.ppo.openrlhf.executor import AgentExecutor\n")

        def remember_group(*arguments: Any, **keywords: Any) -> Any:
            groups.append(placement_group(*arguments, **keywords))
            return groups[-1]

        def create_engines(*arguments: Any, **keywords: Any) -> Any:
            # By now --train.colocate_all has made its placement group.
            workers.update({part: start_workers(part, groups[0]) for part in sharing})
            ray.get([worker.score.remote([]) for started in workers.values() for worker in started])
            RunContext(plan, *(workers[part] for part in parts)).publish()
            once_loaded()
            return create_vllm_engines(
                *arguments, **keywords | {"agent_func_path": str(executor), "remote_rm_url": None}
            )

        replaced = {
            "placement_group": remember_group,
            "create_vllm_engines": create_engines,
            "PolicyModelActor": ray.remote(PolicyActor),
            "ReferenceModelActor": ray.remote(ReferenceActor),
        }
        trainers.install()
        try:
            with patch.multiple(train_ppo_ray, **replaced):
                train_ppo_ray.train(args)
        except ray.exceptions.RayTaskError as error:
            if isinstance(cause := trainers.root_cause(error), UserError | Paused):
                raise cause from None
            raise
