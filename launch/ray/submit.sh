#!/usr/bin/env bash
# Runs a command on a Ray cluster with `ray job submit`, in this folder, and sends the plugin to every node.
# The nodes need OpenRLHF's own environment, and the same paths for models, data and output.
set -euo pipefail

JOBS_URL=${JOBS_URL:-http://127.0.0.1:${JOBS_PORT:-8265}}
export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}

job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
# Ray would pass the arguments through a shell again, so write them into a script to keep their quoting.
printf 'cd %q && exec%s\n' "$PWD" "$(printf ' %q' "$@")" >"$job/job.sh"
environment=$(
  python - <<'PYTHON'
import json, os
from importlib.util import find_spec

packages = ["openrlhf_purm", "tyro", "typeguard", "docstring_parser"]  # This package, and what the nodes lack.
names = ["HF_HOME", "HF_HUB_OFFLINE", "PURM_PLUGINS", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME"]
print(json.dumps({
    "py_modules": [os.path.dirname(find_spec(package).origin) for package in packages],
    "excludes": ["__pycache__"],
    "env_vars": {name: os.environ[name] for name in names if name in os.environ},
}))
PYTHON
)
ray job submit --address "$JOBS_URL" --working-dir "$job" --runtime-env-json "$environment" -- bash job.sh
