#!/bin/bash
# Tried under SLURM 22.05 on one machine only, where no second Ray node can join.
#
#   ray get-auth-token --generate       once; the nodes read it from the shared home folder
#   sbatch slurm.sh data.csv runs/first
#
# Submitting it again goes on where the last job stopped.
#SBATCH --job-name=rayscreen
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=02:00:00
set -euo pipefail

export RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# Without this file, Ray asks cloud metadata addresses where it runs.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

# Ray would otherwise count the whole machine. A third of the memory is left for its own use.
limits=(--num-cpus="$SLURM_CPUS_PER_TASK" --memory=$((SLURM_MEM_PER_NODE * 2 ** 20 * 2 / 3))
        --object-store-memory=$((2 ** 31)))
head=$(hostname):6379

# With --block, Ray ends with this script even where SLURM loses track of daemons.
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
ray start --head --port=6379 "${limits[@]}" --block &
until [[ $(ray status --address="$head" 2>/dev/null) == *CPU* ]]; do
    kill -0 $!  # The job fails here if the head did.
    sleep 2
done

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
    srun --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        --exclude="$SLURMD_NODENAME" ray start --address="$head" "${limits[@]}" --block &
fi

options=(--address "$head" --trials "${TRIALS:-2000}" --time-budget 110m --out "$2")
if [ -e "$2/run.json" ]; then options+=(--resume); fi

# Nodes get work as they join, so there is no need to wait for them.
rayscreen tune "$1" "${options[@]}"
