#!/usr/bin/env bash
# Runs this machine as a node of a Ray cluster, until it is stopped. Arguments go to `ray start`.
#   On the head:    launch/ray/start.sh
#   On the others:  HEAD=10.0.0.1 launch/ray/start.sh [--labels role=reward]
set -euo pipefail

HEAD=${HEAD:-}       # The head's address. Empty on the head itself.
NODE_IP=${NODE_IP:-} # This node's address, if Ray would choose the wrong one.
GPUS=${GPUS:-}       # By default, all that Ray finds.
CPUS=${CPUS:-}
RAY_PORT=${RAY_PORT:-6379}   # Ray uses this port and the next two.
JOBS_PORT=${JOBS_PORT:-8265} # For `ray job submit` and the dashboard, on the head's loopback.
# Anyone who can reach Ray's port can run code, so require a token. Every node needs the head's ~/.ray/auth_token.
export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}

if [[ -n $HEAD ]]; then
  role=(--address "$HEAD:$RAY_PORT")
else
  [[ $RAY_AUTH_MODE != token ]] || (umask 077 && ray get-auth-token --generate >/dev/null)
  # Without this file, the head node queries the cloud metadata address to detect its cloud provider.
  [[ -e ~/ray_bootstrap_config.yaml ]] || echo "{}" >~/ray_bootstrap_config.yaml
  role=(--head --port "$RAY_PORT" --ray-client-server-port $((RAY_PORT + 2)) --dashboard-port "$JOBS_PORT")
fi
exec ray start --block --disable-usage-stats "${role[@]}" \
  --dashboard-agent-listen-port $((RAY_PORT + 1)) --min-worker-port 0 --max-worker-port 0 \
  ${NODE_IP:+--node-ip-address "$NODE_IP"} ${GPUS:+--num-gpus "$GPUS"} ${CPUS:+--num-cpus "$CPUS"} "$@"
