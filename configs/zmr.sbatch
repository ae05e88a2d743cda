#!/usr/bin/env bash
# Runs one zmr job on a dedicated cluster, inside a Slurm allocation:
#
#     sbatch --nodes 8 --cpus-per-task 16 zmr.sbatch job.py --input /shared/in --output /shared/out
#
# The script's arguments are passed to `zmr submit`. After the time limit, the same command resumes the job.
# zmr must be on PATH, and every node must mount the working directory.
#
#SBATCH --job-name=zmr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=1500M
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

key_directory=$(mktemp --directory "$PWD/.zmr-$SLURM_JOB_ID-XXXXXX")
log_path=$PWD/zmr-$SLURM_JOB_ID.log

stop_cluster() {
    set +e
    if [[ -v srun_pid ]]; then
        scancel --quiet --signal=TERM "$SLURM_JOB_ID"
        wait "$srun_pid"
    fi
    [[ -v master_pid ]] && kill "$master_pid" 2>/dev/null && wait "$master_pid"
    rm -rf "$key_directory"
}
trap stop_cluster EXIT

# Waits up to a minute for $3 log events named $2. Fails early if process $1 exits.
wait_for_events() {
    for _ in $(seq 300); do
        (($(grep --count "\"event\": \"$2\"" "$log_path") >= $3)) && return
        kill -0 "$1" 2>/dev/null || break
        sleep 0.2
    done
    return 1
}

zmr keygen "$key_directory" >/dev/null
host=$(sinfo --noheader --Node --nodes="$SLURMD_NODENAME" --format=%o | sed -n 1p)
(umask 077 && : >"$log_path")  # A failure's reason may quote a record.
# On port 0 the master has no state directory. This cluster ends with its allocation, and --resume continues the job.
env -u ZMR_STATE_DIRECTORY zmr-master --key "$key_directory/master.key" --listen "$host:0" --log-level info 2>>"$log_path" &
master_pid=$!
wait_for_events "$master_pid" master.started 1 || { cat "$log_path" >&2; exit 1; }
address=$(sed -n '/"master.started"/s/.*"address": "\([^"]*\)".*/\1/p' "$log_path")

srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 --wait=0 \
    zmr-worker --key "$key_directory/worker.key" --master "$address" --log-level warning &
srun_pid=$!
# The split size depends on the registered workers. Workers that register later still receive tasks.
wait_for_events "$srun_pid" worker.joined "$SLURM_JOB_NUM_NODES" || echo "Not all workers have registered: continuing." >&2

echo "To monitor the job: zmr status --master $address --key $key_directory/client.key" >&2
zmr submit --master "$address" --key "$key_directory/client.key" --resume "$@"
