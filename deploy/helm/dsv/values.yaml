# Build the images from docker/Dockerfile, push them, and name them here.
images:
  coordinator: dsv-coordinator
  worker: dsv-worker
  # Empty takes the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Who the containers run as, and so who owns the files on the shared volume.
user: 10001
group: 10001
# Kubernetes changes the owner of few shared volumes (not NFS's, CephFS's or Lustre's), so the user or
# one of these groups must be allowed to write there already.
supplementalGroups: []

# Secrets whose keys become environment variables of the workers and of `prepare`, such as HF_TOKEN
# and WANDB_API_KEY. Every job's ranks can read them.
environmentSecrets: []

# text or json.
logFormat: json

# Data, checkpoints and samples. Every pod mounts it, and a job's paths must lie within it.
storage:
  mountPath: /data
  # Empty makes a claim, which stays when the release is removed.
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 500Gi

tokens:
  # A Secret with `tokens` (lines of "ROLE TOKEN"), `worker-token`, and for the ServiceMonitor
  # `viewer-token`. Empty generates one token for each role, and upgrades keep them.
  existingSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, valid for each coordinator's Service by its short name.
  # Empty generates a CA and a certificate, and upgrades keep them.
  existingSecret: ""
  # Further DNS names for the generated certificate, such as a load balancer's. Adding one renews it.
  extraNames: []

coordinator:
  serviceType: ClusterIP
  # Ended jobs are forgotten after this long, though their folders stay; 0 keeps them for good.
  keepEndedDays: 30
  postgres:
    # A Secret whose `url` names a PostgreSQL database. Empty keeps the jobs in SQLite, on `state`.
    existingSecret: ""
  # A second coordinator, which takes over within seconds. It needs PostgreSQL, and has a Service of
  # its own, whose name ends in -coordinator-2.
  standby: false
  # For SQLite. It grows on an upgrade if its storage class allows that, and outlasts the release.
  state:
    storageClass: ""
    size: 10Gi
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  extraArgs: []
  nodeSelector: {}
  tolerations: []

worker:
  replicas: 1
  # For each pod. Give it all of a node's, so that its ranks use the links between them.
  # With 0 it offers `cpuSlots` instead.
  gpus: 1
  gpuResource: nvidia.com/gpu
  cpuSlots: 1
  # Lets jobs name a program, and so lets every submitter run any code in the workers' pods. To pass
  # variables on to programs, list their names in DSV_PROGRAM_ENV under `env`. See docs/programs.md.
  allowPrograms: false
  # /dev/shm, through which NCCL joins a pod's ranks. It counts as the pod's memory.
  sharedMemory: 8Gi
  # How long a pod that is told to stop has for its step and its checkpoint.
  graceSeconds: 600
  resources:
    requests: {cpu: "4", memory: 32Gi}
  runtimeClassName: ""
  # NCCL's settings go here.
  env: {}
  extraArgs: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  # RDMA needs IPC_LOCK, which only the `privileged` Pod Security profile allows. The container then
  # starts as root, and at once becomes `user` with that one capability.
  rdma:
    enabled: false
    resource: rdma/hca
    count: 1

# Ranks trust one another, so only workers may reach workers.
networkPolicy:
  enabled: true
  # Peers that may reach the API and the dashboard. Empty admits any; a token is still needed.
  clients: []
  # Peers that may read metrics. A worker's need no token.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  # Also installs alerts.yaml as a PrometheusRule.
  alerts: true
  interval: 15s
  labels: {}

# Runs `dsv prepare SOURCE --out OUT ARGS...` once, and again whenever these values change.
prepare:
  enabled: false
  source: /data/clips
  out: /data/prepared
  args: []
  # The number of pods that divide the files among them.
  # The last to finish joins their work.
  parts: 1
  # Each pod's GPUs, for the encoders of `--model`.
  gpus: 0
  resources:
    requests: {cpu: "2", memory: 4Gi}
