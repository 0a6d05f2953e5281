# Fine-tunes HunyuanVideo 1.5 with a LoRA on one GPU. The export holds a file for diffusers and one
# for ComfyUI.
#
#   dsv train hunyuan-video-lora.yaml --frames 61
#   dsv export runs/hunyuan-video-lora --out lora/

name: hunyuan-video-lora
data: ./clips
output: ./runs/hunyuan-video-lora
steps: 2000

model:
  pretrained: hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v

lora:
  rank: 32

training:
  timestep_shift: 3

samples:
  every_steps: 500
  prompts:
    - A white cockatoo peers into the camera.
