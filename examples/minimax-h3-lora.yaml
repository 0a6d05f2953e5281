# Tunes MiniMax-H3 with a LoRA on clips and their sound, to generate from text or from an image.
#
#   dsv train minimax-h3-lora.yaml
#   dsv export runs/minimax-h3-lora --out lora.safetensors

name: minimax-h3-lora
data: ./clips
output: ./runs/minimax-h3-lora
steps: 1000

model:
  pretrained: MiniMaxAI/MiniMax-H3

recipe: tune

lora:
  rank: 16

training:
  # 30% of the clips are trained as image-to-video, conditioned on their first frame.
  image_share: 0.3

samples:
  every_steps: 250
  prompts:
    - A white cockatoo peers into the camera and whistles.
