"""The `purm` command."""

import io
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from importlib import import_module

from openrlhf_purm.errors import Paused, UserError, full_disk
from openrlhf_purm.logs import NO_TELEMETRY, log_to_stderr
from openrlhf_purm.process import exit_on_sigterm, keep_freed_memory

COMMANDS = {
    "demo": ("demo", "Show reward hacking, and how the penalty prevents it, on one CPU machine"),
    "data": ("data", "Show how a file's rows are parsed, and the text that a model receives"),
    "train": ("train_rm", "Train and calibrate a reward model"),
    "calibrate": ("calibrate", "Add an uncertainty to an existing reward model, with no training"),
    "audit": ("audit", "Find edits that fool a reward model and faults in its data, and optionally fix the model"),
    "select": ("select", "Choose the pairs that are most worth labelling"),
    "repair": ("repair", "Update a reward model with new labels, without training its backbone"),
    "score": ("score", "Compute the reward and uncertainty of each sample in a file"),
    "eval": ("evaluate", "Evaluate a reward model on held-out pairs"),
    "serve": ("serve_rm", "Serve rewards over HTTP, for OpenRLHF's --reward.remote_url"),
    "ppo": ("train_ppo_ray", "Run OpenRLHF's PPO on r − λ·u, optionally monitored by a gold model"),
    "prompts": ("prompts", "Make a file of prompts from preference pairs"),
    "generate": ("generate", "Sample responses from a policy"),
    "compare": ("compare", "Compare two policies by their win rate under a gold model, controlling for length"),
    "best-of-n": ("best_of_n", "Choose λ without PPO, or rerank candidate responses"),
    "report": ("report", "Plot runs in one HTML file"),
    "factors": ("factors", "Inspect and edit a BNRM model's factors"),
    "export": ("export", "Write a reward model as a plain sequence classifier, or a run's checkpoint as a policy"),
}


def main() -> None:
    name, *argv = sys.argv[1:] or ["--help"]
    listing = "\n".join(f"  {command:<10} {summary}" for command, (_, summary) in COMMANDS.items())
    if name in ("-h", "--help"):
        print(f"usage: purm COMMAND [--help]\n\n{listing}")
    elif name in COMMANDS:
        run(import_module(f"openrlhf_purm.cli.{COMMANDS[name][0]}").main, argv)
    else:
        sys.exit(f"purm: there is no command `{name}`. There are: {', '.join(COMMANDS)}")


def run(command: Callable[[list[str]], Iterable[object] | None], argv: list[str] | None = None) -> None:
    """Runs a command. What it yields goes to stdout, and all other output to stderr. User errors have no traceback."""
    argv = sys.argv[1:] if argv is None else argv
    results = sys.stdout
    if isinstance(results, io.TextIOWrapper):
        results.reconfigure(encoding="utf-8")
    os.environ.update(NO_TELEMETRY | dict(os.environ))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log_to_stderr()
    keep_freed_memory()
    exit_on_sigterm()
    try:
        with redirect_stdout(results if {"-h", "--help"} & set(argv) else sys.stderr):
            for result in command(argv) or ():
                print(result, file=results)
        results.flush()
    except BrokenPipeError:  # As after `purm score … | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except UserError as error:
        sys.exit(f"purm: error: {error}")
    except Paused as pause:
        print(f"purm: paused after step {pause}. Run it again with --ckpt.load_enable to resume", file=sys.stderr)
        sys.exit(Paused.STATUS)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if cause := full_disk(error):
            sys.exit(f"purm: error: {cause}\nThe disk for the output, or TMPDIR, is full. Make room and run it again")
        if isinstance(error, OSError):
            sys.exit(f"purm: error: {error}")
        raise
