# Fine-tunes Wan 2.1 with a LoRA on one GPU. Put a copy of this file beside your clips and a
# download of the diffusers pipeline, whose encoders then prepare the clips:
#
#   dsv train wan-lora.yaml --frames 81 --size 832x480

name: wan-lora
data: ./clips
output: ./runs/wan-lora
steps: 2000

model:
  pretrained: ./Wan2.1-T2V-1.3B-Diffusers

lora:
  rank: 32

training:
  timestep_shift: 3

optimizer:
  learning_rate: 1e-4

samples:
  every_steps: 500
  prompts:
    - A white cockatoo peers into the camera.
