{
  "data": "data",
  "scheduling": {
    "device": "cpu"
  },
  "checkpoint": {
    "keep": 1
  },
  "steps": 6,
  "model": {
    "pretrained": "base"
  },
  "lora": {
    "rank": 2
  },
  "attention": "dense",
  "optimizer": {
    "learning_rate": 0.01
  }
}
