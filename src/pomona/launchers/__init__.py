"""Executes planned runs: on this machine, under torchrun or srun, or as SLURM jobs."""
