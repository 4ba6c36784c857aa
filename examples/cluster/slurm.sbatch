#!/bin/bash
# Submit it from this folder, on a file system that all the nodes share: sbatch slurm.sbatch
# The job's ports have no authentication. See docs/clusters.md, which also says what was run.
#SBATCH --job-name=meshwright
#SBATCH --nodes=2
# A node's tasks divide its GPUs, so 1, 2 or 4 tasks would do too.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# Fit these to your nodes. By default a task gets one CPU, on which compiling and reading data crawl.
#SBATCH --cpus-per-task=8
# All of each node's memory: a save holds a copy there of the weights and the optimizer state.
#SBATCH --mem=0
#SBATCH --time=12:00:00
# Five minutes before the limit, the tasks get SIGTERM, save and exit. Submit again to go on.
#SBATCH --signal=TERM@300
# After a preemption or a node's failure, SLURM runs this script again, and the run resumes.
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of SLURM do not pass the count of CPUs on to srun.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# If one task fails, the others end too, and do not wait for it.
srun --kill-on-bad-exit=1 python train.py run
