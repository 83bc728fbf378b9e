"""Runs the defences in a light loop with no Ray. It skips finished runs, and several processes can share the work."""

import argparse
import json
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.screening.loop import Lab
from benchmarks.screening.plan import ARMS, RESULTS, SEEDS, TASK_NAMES, file_of, planned
from benchmarks.screening.tables import screening_tables
from openrlhf_purm.disk import write_text
from openrlhf_purm.process import keep_freed_memory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--arms", nargs="+", choices=ARMS, help="run these with the fresh seeds, instead of the plan")
parser.add_argument("--results", type=Path, default=RESULTS)
parser.add_argument("--work", type=Path, default=Path("runs/screening"), help="the pairs and the proxies")
args = parser.parse_args()
keep_freed_memory()
lab = cache(lambda task: Lab(task, args.work))
for task, arm, seed in product(TASK_NAMES, args.arms, SEEDS) if args.arms else planned(args.results):
    file = file_of(task, arm, seed, args.results)
    with suppress(Timeout), FileLock(args.work / f"{task}-{file.stem}.lock", blocking=False):
        if not file.exists():
            write_text(file, json.dumps(lab(task).run(ARMS[arm], seed)) + "\n")
print(*screening_tables(args.results), sep="\n")
