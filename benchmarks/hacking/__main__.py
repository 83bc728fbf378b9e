"""python -m benchmarks.hacking A > tables.md

Each finished run leaves its curve in --curves, so the command resumes, and several copies can share the work.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.hacking import tables
from benchmarks.hacking.arms import ARMS
from benchmarks.hacking.lab import Lab, Trial
from benchmarks.hacking.tasks import TASKS

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("task", choices=TASKS)
parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
parser.add_argument("--work", type=Path, default=Path("runs/hacking"), help="proxies and whole runs")
parser.add_argument("--curves", type=Path, default=Path(__file__).with_name("curves"))
args = parser.parse_args()

lab = Lab(args.task, args.work, args.curves)
for index in range(max(len(ARMS[arm].settings) for arm in args.arms)):
    for arm in args.arms:
        for setting in ARMS[arm].settings[index : index + 1]:
            with redirect_stdout(sys.stderr):
                lab.run(Trial(arm, setting, tables.SCREENING_SEED, lab.task.screening_steps))
print(tables.screening(lab.curves), tables.alarms(lab.curves), sep="\n")
