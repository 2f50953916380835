# @package _global_
# One SLURM job for each run of a sweep. Needs the slurm extra.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    # New for each command, so that submitit reads no pickle that came with the folder.
    submitit_folder: ${hydra.sweep.dir}/.submitit/${now:%Y-%m-%d_%H-%M-%S_%f}/%j
    timeout_min: 240
    max_num_timeout: 100  # a job that runs out of time is requeued, and resumes
    cpus_per_task: 4
    nodes: ${trainer.num_nodes}
    tasks_per_node: ${trainer.devices}
