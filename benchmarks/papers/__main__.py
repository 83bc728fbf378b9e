"""The two papers' comparisons at small scale.

    python -m benchmarks.papers DATA_FOLDER > tables.md

DATA_FOLDER holds `pairs/` and `ood/`, as docs/benchmarks.md describes. Each finished run is kept under --out, so the
command resumes. It prints the tables as Markdown.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.papers import tables
from benchmarks.papers.runs import Lab
from openrlhf_purm.process import keep_freed_memory

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/papers"), help="features and finished runs")
parser.add_argument("--only", nargs="+", choices=tables.ALL, default=tables.ALL, help="some of the tables")
args = parser.parse_args()

keep_freed_memory()
lab = Lab(args.data, args.out)
for name in args.only:
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout.
        table = tables.ALL[name](lab)
    print(table, flush=True)
