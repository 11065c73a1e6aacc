# An ordinary Slurm cluster with NVIDIA GPUs and Apptainer. docs/containers.md says how to make the image.
# Copy it to ./site.yaml or ~/.config/baton/site.yaml, or name it with --site.
resources:
  accelerator: cuda
  # A node's cores and memory, divided by its GPUs: see `sinfo -o "%P %c %m %G"`.
  cpus_per_device: 8
  memory_per_device: 60G
slurm:
  partition: gpu
  # account: my-lab
  # gres: gpu:a100          # where a partition has several kinds of GPU
  warning_seconds: 300      # enough to write a checkpoint
# Without this section, the nodes run the Python that submits.
container:
  runtime: apptainer
  image: ~/images/baton-cuda.sif      # or docker://REGISTRY/IMAGE:TAG
  # mounts: [/datasets:ro]            # what your own code reads

# Runs and downloads are large, and every node must see them. By default they go to ./runs and to your home.
# output: $SCRATCH/runs
# cache: $SCRATCH/baton

# For jobs of several nodes, where a node's name doesn't lead to its fast network.
# network: {interface: ib0}
# env: {NCCL_IB_HCA: mlx5}

# setup: [module load apptainer]
