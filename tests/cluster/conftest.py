import pytest

from tests.cluster.machines import two_machines
from tests.helpers import write_jsonl


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    both = two_machines(tmp_path_factory.mktemp("home"))
    yield both
    for machine in both:
        machine.power_off()


@pytest.fixture(scope="session")
def job(shared, chat_backbone, purm, bt):
    """The launch scripts' variables, for tiny models. Two ranks cannot share the seventeenth prompt."""
    prompts = write_jsonl(shared / "cluster-prompts.jsonl", [{"prompt": f"Question {n}?"} for n in range(17)])
    return {"POLICY": chat_backbone, "REWARD": purm, "GOLD": bt, "PROMPTS": prompts, "GPU_FLAGS": ""}
