#!/bin/bash
# Trains one model on 16 GPUs, a rank for each. Submit it with sbatch, from a shared folder.
# If the time limit ends it, submit it again: it goes on from its checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
# SIGTERM a minute before the limit, which saves the work.
#SBATCH --signal=TERM@60

# `srun --mpi=list` shows the choices. MPICH takes pmi2, and Open MPI pmix.
srun --mpi=pmi2 densekit train rows.npy --target -1 --device cuda --precision bf16 \
  --hidden 4096,4096,4096 --batch-size 32768 --epochs 100 \
  --checkpoint run.checkpoint --checkpoint-seconds 600 --resume -o model.safetensors
