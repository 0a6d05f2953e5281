# Tunes LTX-2.3 with a LoRA on clips and their sound, to generate from text or from an image.
#
#   dsv train ltx-2-lora.yaml --size 960x544
#   dsv export runs/ltx-2-lora --out lora.safetensors

name: ltx-2-lora
data: ./clips
output: ./runs/ltx-2-lora
steps: 2000

model:
  pretrained: diffusers/LTX-2.3-Diffusers

recipe: tune

lora:
  rank: 32

training:
  # Half of the clips are trained as image-to-video, conditioned on their first frame.
  image_share: 0.5

samples:
  every_steps: 500
  prompts:
    - A white cockatoo peers into the camera and whistles.
