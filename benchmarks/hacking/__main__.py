"""python -m benchmarks.hacking > tables.md

Each finished run leaves its curve in --curves, so the command resumes, and several copies can share the work.
To repeat runs whose curves are committed, name another folder.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.hacking import tables
from benchmarks.hacking.arms import ARMS, CONTROL
from benchmarks.hacking.lab import Lab
from benchmarks.hacking.plan import PLANS
from benchmarks.hacking.plots import AXES, plot
from benchmarks.hacking.results import CURVES, Results

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tasks", nargs="+", choices=PLANS, default=list(PLANS))
parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
parser.add_argument("--work", type=Path, default=Path("runs/hacking"), help="proxies and whole runs")
parser.add_argument("--curves", type=Path, default=CURVES)
parser.add_argument("--plots", type=Path, default=Path("runs/hacking"))
args = parser.parse_args()

complete = []
for task in args.tasks:
    lab = Lab(task, args.work, args.curves)
    for trial in PLANS[task].trials():
        if trial.arm in args.arms:
            with redirect_stdout(sys.stderr):
                lab.run(trial)
    results = Results.load(task, args.curves)
    print(tables.screening(results))
    if results.confirmed():
        print(tables.confirmation(results))
    if results.confirmed() and len(results.confirmed()) == len(PLANS[task].confirmed):
        complete.append(results)
        if CONTROL in PLANS[task].long:
            print(tables.long_runs(results))
if complete:
    print(tables.targets(complete), tables.alarms(complete), sep="\n")
    for against in AXES:
        plot(complete, against, args.plots / f"gold-against-{against}.png")
