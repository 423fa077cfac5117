#!/usr/bin/env bash
# The paper's run on two nodes of four GPUs. Submit with: sbatch scripts/slurm_example.sbatch
#SBATCH --job-name=boss
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue

# One task per node drives all of its GPUs. SIGTERM saves a checkpoint, and the same command resumes.
srun --kill-on-bad-exit fixmatch-boss train --dataset=cifar10p.3@10-1 --train_dir=experiments/boss-set3
status=$?
if [ "$status" -eq 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
