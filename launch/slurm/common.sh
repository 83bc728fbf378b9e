# Settings and functions that the sbatch templates source.
# shellcheck shell=bash

IMAGE=${IMAGE:-}     # An Apptainer image that has this package. Empty to use the environment that you submit from.
BINDS=${BINDS:-$PWD} # The folders to mount in the container besides your home, separated by commas.
OFFLINE=${OFFLINE:-} # 1 if the nodes have no internet. First run `hf download MODEL`, with HF_HOME on a shared disk.

[[ -z $OFFLINE ]] || export HF_HUB_OFFLINE=1
container=()
[[ -z $IMAGE ]] || container=(apptainer exec --nv --bind "$BINDS" "$IMAGE")
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${nodes[0]}" | awk '$1 !~ /^127\./ { print $1; exit }')
head_ip=${head_ip:-$(hostname -I | cut -d' ' -f1)} # This script runs on the first node.
port=$((20000 + SLURM_JOB_ID % 1000 * 10))         # Ten ports per job, below Linux's ephemeral range.
export NODES=${#nodes[@]} GPUS=${GPUS:-$SLURM_GPUS_ON_NODE}
step=(srun --overlap --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1)
on_head=("${step[@]}" --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" "${container[@]}")

closing=
trap 'closing=$SECONDS' USR1 # The templates ask Slurm to send USR1 900 seconds before the time limit.
trap 'stop_steps' EXIT

# Ends what this job started. `ray stop` would also end other jobs' clusters.
stop_steps() {
  jobs -pr | xargs -r kill 2>/dev/null || true
  wait
}

start_ray() {
  export RAY_PORT=$port JOBS_PORT=$((port + 3)) CPUS=${CPUS:-$SLURM_CPUS_ON_NODE} RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}
  NODE_IP=$head_ip "${on_head[@]}" "$LAUNCH/ray/start.sh" &
  until (: <"/dev/tcp/127.0.0.1/$JOBS_PORT") 2>/dev/null; do
    kill -0 $! || exit 1
    sleep 1
  done
  if ((NODES > 1)); then
    HEAD=$head_ip "${step[@]}" --nodes=$((NODES - 1)) --ntasks=$((NODES - 1)) --exclude="${nodes[0]}" \
      "${container[@]}" "$LAUNCH/ray/start.sh" &
  fi
  export RAY_ADDRESS=$head_ip:$port SUBMIT=
}

# Runs a training command. Near the time limit, it asks for a checkpoint and requeues the job to resume from it.
until_time_limit() {
  "$@" &
  local training=$! status=0
  while kill -0 $training 2>/dev/null; do
    [[ -z $closing || ! -d $OUT ]] || touch "$OUT/pause"
    [[ -z $closing ]] || ((SECONDS < closing + 780)) || kill $training # Stop early: Slurm won't requeue on a timeout.
    sleep 1
  done
  wait $training || status=$?
  stop_steps
  if [[ -n $closing ]] && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
  fi
  return $status
}
