# Fine-tunes both experts of Wan 2.2's image-to-video model, with a LoRA each, on one GPU. On a
# small GPU, the job automatically moves what does not fit to host memory.
#
#   dsv train wan-experts.yaml
#   dsv export runs/wan-experts --out loras/

name: wan-experts
data: ./clips
output: ./runs/wan-experts
steps: 3000

model:
  pretrained: Wan-AI/Wan2.2-I2V-A14B-Diffusers

lora:
  rank: 32

samples:
  at_start: true
  every_steps: 1000
  prompts:
    - The cockatoo raises its crest.
  images:
    - ./cockatoo.png
