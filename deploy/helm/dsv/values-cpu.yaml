# For trying DSV on a cluster of one node and no GPU.
storage:
  accessMode: ReadWriteOnce
  size: 5Gi

coordinator:
  state:
    size: 1Gi

worker:
  replicas: 2
  gpus: 0
  sharedMemory: 64Mi
  graceSeconds: 60
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: "1", memory: 3Gi}
