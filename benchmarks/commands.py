"""Runs `purm` commands in the benchmark's own process."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from importlib import import_module

from openrlhf_purm.cli.main import COMMANDS


def purm(line: str) -> dict:
    """The JSON that the command prints, if any."""
    name, *argv = shlex.split(line)
    with redirect_stdout(sys.stderr):
        results = list(import_module(f"openrlhf_purm.cli.{COMMANDS[name][0]}").main(argv) or ())
    return json.loads(results[0]) if results else {}
