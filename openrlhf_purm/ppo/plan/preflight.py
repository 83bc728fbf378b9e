"""Checks, before anything starts, for settings that would make a run fail late or train on the wrong reward."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

from openrlhf_purm.disk import read_json
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.methods import find_method
from openrlhf_purm.model.checkpoint import find_file, read_config
from openrlhf_purm.model.formats import Format, check_reward_model, identify
from openrlhf_purm.model.tokenizer import load_tokenizer
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.placement import check_sharing
from openrlhf_purm.ppo.plan.plan import Plan
from openrlhf_purm.reward.endpoint import COMPARISON, RATING, read_prompt
from openrlhf_purm.reward.pipeline import RewardPipeline


def check_reward(config: PPOConfig) -> None:
    """Checks the reward models, gold and the judge. This needs neither OpenRLHF nor Ray, so it runs first."""
    models = list(config.reward.models.values())
    for part, prompt in ((config.gold, RATING), (config.judge, COMPARISON)):
        if part.is_endpoint:
            read_prompt(part.prompt, prompt)
        elif part.is_file:
            require(Path(str(part.model_name_or_path)).is_file(), f"{part.model_name_or_path} does not exist")
        elif part.count:
            models.append(str(part.model_name_or_path))
    for name in models:
        if check_reward_model(name) == Format.OURS:
            find_method(read_config(name)["method"])
    RewardPipeline.for_saved(config.reward, config.penalty, learns=bool(config.judge.count))


def check(plan: Plan) -> None:
    _check_code(plan)
    _check_critic(plan)
    _check_urls(plan)
    check_sharing(plan)
    require(
        plan.samples_per_prompt > 1 or not plan.config.judge.count,
        "a judge compares two responses to one prompt, so it needs --rollout.n_samples_per_prompt of 2 or more",
    )


def _check_code(plan: Plan) -> None:
    config = plan.config
    for name in filter(None, {plan.policy, plan.critic}):
        settings = read_config(name)
        tokenizer = find_file(name, "tokenizer_config.json")
        has_code = "auto_map" in settings or (tokenizer and "auto_map" in read_json(Path(tokenizer)))
        require(
            config.actor.trust_remote_code or not has_code,
            f"{name} ships Python code, which OpenRLHF would run. Pass --actor.trust_remote_code to allow that",
        )
    for file in (plan.own_executor, *plan.own_reward_urls):
        require(not str(file).endswith(".py") or Path(str(file)).is_file(), f"{file} does not exist")


def _check_critic(plan: Plan) -> None:
    config, policy, critic = plan.config, plan.policy, plan.critic
    if not critic or critic == policy:
        return
    cure = "Leave out --critic.model_name_or_path to initialise the critic from the policy"
    require(identify(critic) != Format.OURS, f"OpenRLHF cannot load {critic} as a critic. {cure}")
    ours, theirs = (load_tokenizer(name, config.actor.trust_remote_code).get_vocab() for name in (policy, critic))
    require(
        ours.items() <= theirs.items(),
        f"the critic reads the policy's token ids, but {critic} has a different vocabulary. {cure}",
    )


def _check_urls(plan: Plan) -> None:
    for url in plan.own_reward_urls:
        if url.endswith(".py"):
            continue
        address = urlsplit(url)
        require(
            not (address.username or address.password),
            "--reward.remote_url holds a secret, which OpenRLHF would print and send to W&B. "
            "Name a reward_func file that reads it from the environment",
        )
        require(address.scheme in ("http", "https"), f"--reward.remote_url {url} is neither a URL nor a .py file")
        try:
            port = address.port or socket.getservbyname(address.scheme)
            socket.create_connection((address.hostname, port), timeout=10).close()
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach --reward.remote_url {url}: {error}. Start that server first") from None
