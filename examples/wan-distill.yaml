# Distils Wan 2.1 into a LoRA that generates in 4 steps, with no guidance. Put a copy of this file
# beside your prompts and a download of the diffusers pipeline:
#
#   dsv train wan-distill.yaml --frames 81 --size 832x480
#
# prompts.txt has one prompt a line. See docs/guides/distil-a-model.md.

name: wan-distill
recipe: distill
data: ./prompts.txt
output: ./runs/wan-distill
steps: 1000

model:
  pretrained: ./Wan2.1-T2V-1.3B-Diffusers

lora:
  rank: 64

training:
  batch_size: 8
  ema_decay: 0.99

distill:
  student_steps: 4
  guidance: 4

# Each round of samples gets a checkpoint, so that you can export the one that looks best.
checkpoint:
  every_steps: 100

samples:
  at_start: true
  every_steps: 100
  prompts:
    - A white cockatoo peers into the camera.
