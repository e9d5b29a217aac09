#!/bin/bash
# A Slurm job that goes on, one time slot after another, until its training is done:
#
#     sbatch requeue.sbatch train ctr --train clicks --out run --time-limit 3h45m
#
# Keep --time-limit below --time by what a checkpoint takes, with some minutes to spare. If the job is preempted or
# cancelled instead, Slurm's SIGTERM also saves a checkpoint.
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

srun jagline "$@"
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
