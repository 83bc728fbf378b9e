"""The GPU path's wiring, with real vLLM. `make test-vllm` runs this in an environment of its own."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from openrlhf_purm import RewardModel
from openrlhf_purm.logs import NO_TELEMETRY
from openrlhf_purm.model.reward_model import as_samples
from openrlhf_purm.ppo.cpu import private_copy
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import ROOT, SMOL, call, means, save_backbone, train_rm, write_jsonl
from tests.ppo_helpers import DRIFT, Watched, assert_replays, scalars

VLLM = {
    "OPENRLHF_VLLM_MODULE": "vllm",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_PLUGINS": "purm_cpu_shim",
}


@pytest.mark.parametrize("flags", ["", "--ds.lora.rank 4 --actor.adam.lr 0.05"], ids=["full", "lora"])
def test_ppo_with_vllm(flags, base, purm, tmp_path):
    policy, out = save_backbone(tmp_path / "policy", "llama", SMOL, hidden_size=128, head_dim=32), tmp_path / "out"
    line = (
        f"{base} --actor.model_name_or_path {policy} --ckpt.output_dir {out} --ds.param_dtype bf16 "
        "--vllm.enforce_eager --vllm.gpu_memory_utilization 0.1 --algo.advantage.estimator rloo --actor.adam.lr 1e-2 "
        f"--algo.kl.init_coef 0.01 --algo.advantage.is_correction_level token {DRIFT} {flags}"
    )
    program = sys.executable, "-m", "openrlhf_purm.cli.train_ppo_ray"
    command = Watched(line.removeprefix("ppo "), tmp_path / "log", program, **VLLM).succeeded()
    assert "EngineCore" in command.log.read_text() and command.survivors() == []
    assert len(list(RunLog(out).figures)) == 3
    assert_replays(purm, out)
    stale, moved = (scalars(out)[f"train/{name}"][-1] for name in ("vllm_kl", "kl"))
    print(f"KL to the engine is {stale:.4f}, and to the first policy {moved:.4f}")
    assert abs(stale) < moved / 10


def test_vllm_loads_an_exported_model(pairs_file, tmp_path):
    backbone = save_backbone(tmp_path / "backbone", "llama", SMOL, hidden_size=128, head_dim=32)
    model = train_rm(backbone, pairs_file, tmp_path / "rm", "--rm.freeze_backbone")
    call(f"export {model} --out {tmp_path / 'classifier'}")
    ours = RewardModel.from_pretrained(model)
    samples = as_samples(["Hi"] * 3, ["great kind", "awful rude", "so very clear"])
    prompts = [{"prompt_token_ids": rendered.windows[0]} for rendered in ours.render(samples)]
    program = (
        f"import vllm; llm = vllm.LLM('{tmp_path}/classifier', runner='pooling', dtype='float32', enforce_eager=True,"
        "  max_model_len=128, gpu_memory_utilization=0.1)\n"
        f"found = llm.classify({prompts}, pooling_params=vllm.PoolingParams(use_activation=False))\n"
        "print('SCORES', [one.outputs.probs[0] for one in found])"
    )
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment = os.environ | VLLM | NO_TELEMETRY | loopback | {"VLLM_PLUGINS": ""}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    (theirs,) = (json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("SCORES"))
    gaps = [score - mean for score, mean in zip(theirs, means(ours, samples), strict=True)]
    assert max(gaps) - min(gaps) < 1e-2  # They differ by a constant.


def test_the_gpu_path_needs_no_patch(chat_backbone, purm, bt, tmp_path):
    """The launch script's GPU flags pass preflight, and our classes fit, on OpenRLHF exactly as it is released."""
    with zipfile.ZipFile(private_copy._wheel(tmp_path)) as wheel:
        wheel.extractall(tmp_path)
    (site,) = tmp_path.glob("*.data/purelib")
    next(tmp_path.glob("*.dist-info")).rename(site / "openrlhf-0.11.2.dist-info")
    # This machine has neither flash-attn nor GPUs, and nothing in a dry run calls either.
    (site / "sitecustomize.py").write_text(
        "import sys, importlib.machinery as machinery\n"
        "from unittest.mock import MagicMock\n"
        "for name in ('flash_attn', 'flash_attn.bert_padding', 'flash_attn.utils', 'flash_attn.utils.distributed'):\n"
        "    sys.modules[name] = MagicMock(__spec__=machinery.ModuleSpec(name, None))\n"
        "from openrlhf_purm.ppo import cluster\n"
        "cluster.torch = MagicMock(**{'cuda.device_count.return_value': 8})"
    )
    environment = os.environ | {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",  # noqa: PTH120
        "PYTHONPATH": str(site),
        "PURM_CACHE": str(tmp_path / "cache"),
        "SUBMIT": "",
        "PROMPTS": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}]),
    }
    environment |= {"POLICY": chat_backbone, "REWARD": purm, "GOLD": bt, "OUT": str(tmp_path / "out")}
    done = subprocess.run([ROOT / "launch/ray/ppo.sh", "--dry-run"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout)["gpus"] == {"policy": 8} and not (tmp_path / "cache").exists()
