"""The commands and the code that the manual shows, as written, in a folder where their names are tiny models."""

import json
import os
import re
import shlex
import subprocess

import pytest

from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import ROOT, call, launcher_environment, preference_rows, server, shell, train_rm, write_jsonl
from tests.ppo_helpers import PROMPTS, SMALL, Watched

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.fixture(scope="module")
def bnrm(shared, chat_backbone, pairs_file):
    flags = "--rm.method bnrm --rm.options factors 64 mlp_width 16 --rm.freeze_backbone --train.max_epochs 20"
    return train_rm(chat_backbone, pairs_file, shared / "bnrm", flags)


@pytest.fixture
def folder(tmp_path, monkeypatch, chat_backbone, bnrm, bt, purm, pairs_file, test_file):
    (tmp_path / "runs/demo").mkdir(parents=True)
    names = {"MODEL": chat_backbone, "POLICY": chat_backbone, "RM": bnrm, "GOLD": bt, "runs/demo/proxy": purm}
    names |= {"pairs.jsonl": pairs_file, "test.jsonl": test_file, "examples": ROOT / "examples"}
    for name, target in names.items():
        (tmp_path / name).symlink_to(target)
    rows = preference_rows(2 * PROMPTS, seed=2)
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"], "answer": "e"} for row in rows])
    write_jsonl(tmp_path / "math.jsonl", [{"prompt": f"{n} + 1?", "response": str(n + 1)} for n in range(8)])
    candidates = [{"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"]]} for row in rows]
    write_jsonl(tmp_path / "candidates.jsonl", candidates)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] * (page.name in ("README.md", "ppo.md", "training.md")))
        for page in PAGES
        if commands(page) and page != TUTORIAL
    ],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page(page, folder):
    for words in commands(page):
        match words:
            case ["purm", "ppo", *flags]:
                run_ppo(shlex.join(flags), folder)
            case ["purm", "serve", *flags]:
                with server(shlex.join([*flags, "--port", "0"])) as client:
                    reply = client.post("/get_reward", json={"query": ["Hi there"], "prompts": ["Hi"]})
                    assert "gold_reward" in reply.json()["extra_logs"]
            case ["purm", *rest]:
                results = call(shlex.join(rest))
                assert results or (folder / rest[-1] / "calibration.safetensors").exists()
            case ["deepspeed", *rest]:
                environment = launcher_environment()
                subprocess.run(["deepspeed", *environment["LAUNCH_FLAGS"].split(), *rest], env=environment, check=True)
            case _:
                assert_exists(words)


@pytest.mark.long
def test_the_tutorial(tmp_path, monkeypatch):
    """Its commands as written, but for the number of pairs and steps. What they print has the lines that it shows."""
    monkeypatch.chdir(tmp_path)
    smaller = {
        "demo": "--pairs 128 --steps 2",
        "audit": "--samples 8",
        "ppo": "--ckpt.save_steps 1",
        "export": "--step 2",
    }
    printed = ""
    for _, command, *flags in commands(TUTORIAL):
        done = shell(f"{command} {shlex.join(flags)} {smaller.get(command, '')}")
        assert done.returncode == 0, done.stderr[-3000:]
        printed += done.stdout + done.stderr

    def form(text):
        return re.sub(r"-?\d[\d,.]*|\b(ok|weak|fooled)\b|\s", "", text)

    for line in "".join(blocks(TUTORIAL, "text")).splitlines():
        assert line == "..." or form(line) in form(printed), line
    for policy in ("run/best", "judged/best", "run-step-2"):
        assert (tmp_path / policy / "model.safetensors").exists()


def run_ppo(flags, folder):
    """On small batches and with no critic. A run takes a minute, so most stop after their checks."""
    line = f"ppo {flags} {SMALL} --algo.advantage.estimator rloo"
    if "--reward.remote_url" not in flags and "--ckpt.output_dir run" not in flags:
        assert json.loads(*call(f"{line} --dry-run {'--rollout.batch_size 64' * ('--plan' in flags)}"))["gpus"]
        return
    Watched(f"{line} --ckpt.save_steps 1", folder / "ppo.log").succeeded()
    (log,) = (RunLog(path.parent) for path in folder.glob("*/run.json"))
    assert [step["step"] for step in log.figures] == [1, 2]
    if "--reward.remote_url" in flags:
        assert all(line["rule_reward"] == ("e" in line["response"]) for line in log.samples)
    else:
        assert (log.folder / "best/model.safetensors").exists()


def assert_exists(words):
    """An installation, a benchmark or a cluster's script, which `make test-cluster` runs."""
    words = [word for word in words if not re.match("[A-Z_]+=", word)] or words
    if words[0] == "make":
        subprocess.run([*words, "--dry-run", "-C", ROOT], check=True, capture_output=True)
    elif words[:2] == ["python", "-m"]:
        module = ROOT / words[2].replace(".", "/")
        assert module.with_suffix(".py").exists() or (module / "__main__.py").exists()
    elif scripts := [word for word in words if word.startswith(("launch/", "examples/", ".ci/"))]:
        assert all((ROOT / script).is_file() for script in scripts)
    else:
        assert words[0] in ("pip", "hf", "export"), f"no test knows how to run {words}"


@pytest.mark.parametrize("code", [code for page in PAGES for code in blocks(page, "python")])
def test_the_python(code, folder, capsys):
    exec(code, {})
    assert capsys.readouterr().out


def test_the_change_to_an_openrlhf_script(folder):
    (diff,) = blocks(ROOT / "docs/ppo.md", "diff")
    lines = diff.splitlines()
    assert sum(line.startswith("+") for line in lines) == sum(line.startswith("-") for line in lines) == 3
    script = "\n".join(line[1:] for line in lines if not line.startswith("-"))
    (folder / "CALIBRATED").symlink_to("RM")
    path = {"PATH": launcher_environment()["PATH"]}
    done = subprocess.run(["bash", "-c", f"{script} --dry-run"], env=os.environ | path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert (plan["penalty"]["uncertainty"], plan["penalty"]["weight"], plan["kl"]) == ("posterior", 1, 0.1) and plan[
        "gold_model"
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
