#!/bin/bash
# Trains one job on every node of an allocation. Its arguments are those of `dsv train`:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 train.sbatch job.yaml --out run/
#
# Before the time limit, and on preemption, it writes a checkpoint; once requeued, it resumes from
# there. The notice asked for below must cover a step and a checkpoint.
#
#SBATCH --job-name=dsv
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

"${DSV:-dsv}" train --slurm "$@" &
train=$!

requeue=false
trap 'requeue=true; kill -TERM "$train"' USR1
# Slurm sends this to dsv too, and itself decides whether the job runs again.
trap : TERM

# A signal ends a wait before its process has ended.
while kill -0 "$train" 2>/dev/null; do wait "$train"; done
wait "$train"
status=$?

# A job that exits in a preemption's grace time would count as ended. One that has been cancelled
# meanwhile is no longer running, and stays cancelled.
if ((status == 130)); then
  job=$(scontrol show job "$SLURM_JOB_ID")
  [[ $job == *PreemptTime=[0-9]* ]] && requeue=true
  if $requeue && [[ $job =~ JobState=(RUNNING|SIGNALING) ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit "$status"
