{
  "data": "data",
  "scheduling": {
    "device": "cpu"
  },
  "checkpoint": {
    "keep": 1
  },
  "steps": 8,
  "model": {
    "blocks": 1,
    "heads": 2,
    "head_dim": 16,
    "ffn_dim": 16
  },
  "sparsity": {
    "max_dense_steps": 4,
    "ramp_steps": 0,
    "dense_above": 1
  },
  "parallel": {
    "ranks": 2
  }
}
