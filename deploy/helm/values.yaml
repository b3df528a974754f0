# Required: the image that you built from the Dockerfile and pushed, with its tag.
image: ""
imagePullSecrets: []

# A Hugging Face hub id, or a folder under /data.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# More flags of `headrace serve`, such as --max-model-len=8192. Leave the ports as they are.
args: []
# More of the container's `env`, such as HF_TOKEN from a Secret.
env: []

# Unused with autoscaling.
replicas: 1
# An old pod goes first, since a new one could wait for its GPU for ever. With devices to spare,
# set maxSurge 1 and maxUnavailable 0, and an upgrade leaves no gap.
strategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
# Whether a replica asks for GPUs, one for each rank, or runs on CPUs.
gpu: true
tensorParallelSize: 1
# docs/serving.md says how to size memory.
resources:
  requests: {cpu: 4, memory: 16Gi}
  limits: {memory: 16Gi}
# Triton's processes talk through /dev/shm. What they use of it counts toward the memory limit.
sharedMemory: 1Gi
# The volume at /data, for models and compiled kernels. To download once for all pods, give
# `persistentVolumeClaim: {claimName: NAME}`. Empty, it lasts as long as its pod.
cache: {}

# With the name of a Secret, every request must bring the key that it holds.
apiKey:
  secretName: ""
  secretKey: api-key

# Longest that a start may take, with its download.
startupSeconds: 1800
# A pod that is told to go waits this long at most for its open requests, and then ends them.
# Let it cover your longest answer.
drainSeconds: 60

# For the Prometheus Operator. It is the way to scrape a server that has a key.
podMonitor:
  enabled: false
  labels: {}

# Needs headrace_requests_waiting in the custom metrics API, as from prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4
  # An empty queue does not mean spare replicas, and a replica is slow to come back.
  scaleDownAfterSeconds: 900

nodeSelector: {}
tolerations: []
