"""What each file of `ppo/openrlhf` relies on in OpenRLHF. After an upgrade, these say which file to look at."""

import ast
import asyncio
import inspect
from importlib import import_module
from types import SimpleNamespace

import pytest

from openrlhf_purm.ppo.cluster import Cluster
from tests.families import byte_tokenizer
from tests.helpers import ROOT

TRAINER, ASYNC = "trainer.ppo_trainer", "trainer.ppo_trainer_async"
GENERATOR = "trainer.ppo_utils.samples_generator:SamplesGenerator"
# For each file: a function of OpenRLHF's, and code that it must hold, in this order.
ASSUMPTIONS = {
    "arguments": [("cli.train_ppo_ray:", ['if __name__ == "__main__":', "parse_args()", "train(args)"])],
    "sizes": [
        (f"{TRAINER}:BasePPOTrainer.ppo_train", ["ds.enable_sleep", "critic_model_group", "actor_model_group"]),
        (f"{GENERATOR}.generate_samples", ["vllm.enable_sleep", '"wake_up"', '"sleep"']),
        ("models.actor:Actor.forward", ['output["logits"].to(torch.float32)']),
        ("utils.deepspeed.deepspeed:DeepspeedStrategy.get_ds_eval_config", ["self.stage if self.stage == 3 else 0"]),
    ],
    "refusals": [
        ("trainer.ppo_utils.length_penalty:", ["stop_properly_penalty_coef < 0", "* stop_properly_penalty_coef"])
    ],
    "job": [
        (
            "cli.train_ppo_ray:train",
            ["placement_group(", "create_vllm_engines(", "agent_func_path=", "PolicyModelActor", "ReferenceModelActor"],
        )
    ],
    "prompts": [
        (
            f"{TRAINER}:prepare_datasets",
            [
                "blending_datasets(",
                "prompt_dataset",
                ".select(",
                "PromptDataset(",
                "blending_datasets(",
                "eval.dataset",
            ],
        ),
        ("datasets.prompts_dataset:PromptDataset.__getitem__", ["datasources[", "prompts[", "labels[", "images["]),
    ],
    "run_context": [(f"{GENERATOR}._process_response_into_experience", ['labels=[response["label"]]'])],
    "executor": [
        (
            "trainer.ray.vllm_engine:RolloutRayActor.generate_responses",
            ["label=label", "sampling_params=sampling_params,", "range(num_samples)", "asyncio.gather"],
        ),
        ("utils.agent:SingleTurnAgentExecutor.execute", ["_fetch_rewards_via_func", "_via_http", "except Exception"]),
    ],
    "fixed_length": [("utils.agent:SingleTurnAgentExecutor.execute", ["effective_params = sampling_params"])],
    "trainers": [
        ("cli.train_ppo_ray:train", ["import PPOTrainerAsync", "import PPOTrainer"]),
        (f"{GENERATOR}._dispatch_prompts_to_vllm", ["hf_tokenizer=self.tokenizer"]),
        (f"{TRAINER}:PPOTrainer.evaluate", ["samples_generator.generate_eval_samples("]),
        (f"{ASYNC}:GenerateSamplesActor._run_eval", ["samples_generator.generate_eval_samples("]),
        (f"{ASYNC}:GenerateSamplesActor.fit", ["rollout_slots.get(", "_should_eval(", "_run_eval("]),
        (f"{ASYNC}:PPOTrainerAsync.__init__", ["GenerateSamplesActor.", "TrainingActor."]),
    ],
    "train_step": [
        (
            f"{TRAINER}:PPOTrainer.fit",
            [
                "init_checkpoint_states(",
                "train_step(",
                "save_logs_and_checkpoints(",
                "evaluate(",
                "save_best_checkpoint(",
            ],
        ),
        (f"{TRAINER}:BasePPOTrainer.train_step", ["make_experience_batch(", "_compute_rollout_stats("]),
        (f"{TRAINER}:BasePPOTrainer.save_logs_and_checkpoints", ["ckpt.save_steps", "client_states=client_states"]),
    ],
    "policy": [
        (
            "trainer.ray.ppo_actor:ActorPPOTrainer.broadcast_to_vllm",
            ["ds_shape", "named_parameters() if p.requires_grad"],
        ),
        ("trainer.ray.ppo_actor:PolicyModelActor.save_model", ["ckpt.output_dir"]),
    ],
}


@pytest.fixture(autouse=True)
def importable():
    Cluster.prepare(None)


def source(name):
    module, _, path = name.partition(":")
    text = inspect.getsource(import_module(f"openrlhf.{module}"))
    node = ast.parse(text)
    for part in filter(None, path.split(".")):
        (node,) = (inner for inner in node.body if getattr(inner, "name", None) == part)
    return ast.get_source_segment(text, node) if path else text


def test_every_file_has_its_assumptions():
    files = {path.stem for path in (ROOT / "openrlhf_purm/ppo/openrlhf").glob("*.py")}
    assert files - {"__init__"} == ASSUMPTIONS.keys()


@pytest.mark.parametrize("file", ASSUMPTIONS)
def test_openrlhfs_source(file):
    for name, pieces in ASSUMPTIONS[file]:
        rest = source(name)
        for piece in pieces:
            assert piece in rest, f"{name} no longer has `{piece}` at that point"
            rest = rest.partition(piece)[2]


def test_an_executor_reports_the_policys_tokens_and_whether_they_were_cut_off():
    from openrlhf.utils.agent import SingleTurnAgentExecutor

    async def generate(tokens, settings, **_):
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=[7, 8], finish_reason="length", logprobs=None)])

    settings, tokenizer = SimpleNamespace(max_tokens=2, logprobs=None), byte_tokenizer()
    execute = SingleTurnAgentExecutor().execute(
        "abcde", "L", settings, 5, tokenizer, SimpleNamespace(generate=generate)
    )
    output = asyncio.run(execute)
    assert output["observation_tokens"] == [*tokenizer("cde").input_ids, 7, 8]
    assert (output["action_ranges"], output["truncated"], output["label"]) == ([(3, 5)], True, "L")
