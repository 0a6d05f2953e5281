# Trains a model of Wan 1.3B's size from random weights, on eight GPUs.
#
#   dsv prepare ./clips --out prepared --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers
#   dsv submit from-scratch.yaml --watch

name: from-scratch
data: ./prepared
output: ./runs/from-scratch
steps: 100000

model:
  preset: wan-1.3b

training:
  batch_size: 16
  timestep_shift: 3
  ema_decay: 0.9999

sparsity:
  density: 0.125

# Two groups take different clips; the four ranks of a group split one clip's tokens.
parallel:
  ranks: 8
  data_parallel: 2

# Keep training on as few as four GPUs if the others fail or are needed by another job.
scheduling:
  min_ranks: 4

checkpoint:
  every_steps: 1000
