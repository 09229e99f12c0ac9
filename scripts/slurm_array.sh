#!/bin/bash
# A Slurm job array in which each task does one shard. After a time limit or a failure, submit it again.
#
#   sbatch --gres=gpu:1 scripts/slurm_array.sh INPUT... OUTPUT MODEL [OPTION...]
#   gpuclassify merge-reports reports-JOBID/*.json
#
# Options given to sbatch, such as --array=0-31 or --partition, win over those below.
#SBATCH --job-name=gpuclassify
#SBATCH --array=0-3
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@30

# With exec, the signal before the time limit reaches gpuclassify, which then stops and writes its report.
# --device cuda keeps a task without a GPU from running for days on the CPU. A later --device wins.
exec gpuclassify classify --device cuda --shard auto --report "reports-$SLURM_ARRAY_JOB_ID/{shard}.json" "$@"
