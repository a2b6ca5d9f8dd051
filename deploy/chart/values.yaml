image:
  repository: node-device-api # Your build of deploy/Dockerfile.
  tag: "" # The chart's appVersion if empty. A sha256: digest works too.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These have the names and meanings of NVIDIA's chart. A value beats the config file; null leaves it to that file.
migStrategy: null # none, single or mixed
deviceListStrategy: null # Any of envvar, volume-mounts, cdi-annotations and cdi-cri.
deviceIDStrategy: null # uuid or index
deviceDiscoveryStrategy: null
failOnInitError: null
gdrcopyEnabled: null
gdsEnabled: null
mofedEnabled: null
nvidiaDriverRoot: null # If null, it is looked for in the usual places whenever the server mounts the host's files.
nvidiaDevRoot: null
# Whether device nodes go to the kubelet, so that a reload of systemd cannot take them from a pod. If null they do,
# unless only a config file moves the driver root. True also makes the server privileged, which protects its own access
# in the same way.
compatWithCPUManager: null
cdi:
  nvidiaHookPath: null
  featureFlags: null
mps:
  root: /run/nvidia/mps
  daemon: false # Runs the MPS control daemon, privileged, on the nodes that have the label nvidia.com/mps.capable=true.
  resources: {} # The daemon's. It requests 50m and 128Mi by default.

# Config files, of which the label nvidia.com/device-plugin.config picks one for each node.
config:
  name: "" # A ConfigMap of your own, or
  map: {} # names and texts, from which the chart makes one.
  default: ""
  fallbackStrategies: [named, single]

# device-agent, which shows the GPUs to kubectl and takes cordons from the cluster. It needs cluster-wide rights.
agent:
  enabled: false
  definitions: true # Of Gpu and GpuNode. Only one release in a cluster can have them.
  resources: {} # It requests 20m and 96Mi by default.

# device-controller, which marks silent nodes Unknown for kubectl and the scheduler. It runs only if the agent does.
controller:
  enabled: true
  replicas: 2 # One of them works.
  requestsPerSecond: null # Its pace when many nodes fall silent. By default 50.
  resources: {} # It requests 20m and 160Mi by default.
  nodeSelector: {} # By default any Linux node, and rather one with no GPUs.
  tolerations: null # If null, those of the server's pod. It always tolerates device.nvidia.com/unhealthy.

# Dynamic Resource Allocation, in place of the device plugin. It needs Kubernetes 1.34 and CDI. Drain a node to change it.
# Values for NVIDIA's DRA chart, such as kubeletPlugin, are taken too: see docs/dra.md.
dra:
  enabled: false
  # The DeviceClasses to make, under nvidia.com. Only one release can have each.
  classes: [gpu, mig, shared-gpu, shared-mig, gds, gdrcopy, mofed]
  validateClaims: true # Refuse a claim that the server could not prepare when it is made, anywhere in the cluster.
  taints: false # Taint a device that is out of service, where the cluster keeps taints, rather than leave it out.

# Has the agent keep the labels of NVIDIA's GPU feature discovery on each Node. It turns the agent on too.
labels:
  enabled: false

# The agent's repair of faulty GPUs, which turns the agent on too. It may then evict its node's pods, and both it and
# the server are privileged.
repair:
  enabled: false
  dryRun: false # With enabled, only records what it would do, and has no further right.
  resetCommand: "" # For sh, with $GPU_UUID and $GPU_INDEX. If empty, the driver's nvidia-smi --gpu-reset.
  burnInCommand: "" # Likewise. A repaired GPU must pass it. With burnIn.enabled, it replaces the built-in test.
  rebootSentinel: /var/run/reboot-required # The host's file that asks kured for a reboot.
  noReboots: false # If true, a GPU that needs a reboot needs a person instead.
  maxAttempts: 2 # Resets, requests for a reboot, and drains that led to neither, of one GPU in 24 hours.
  # These three count nodes. Each is a number, a share of the fleet, or both for the larger of the two.
  maxConcurrentRepairs: 3 # A node does one GPU at a time.
  maxRepairsPerHour: 10,1% # One node more for either of these stops all repair until it is resumed.
  maxFailuresPerHour: 3,0.5%
  drainTimeout: 30m
  resetTimeout: 5m
  burnInTimeout: 30m
  rebootTimeout: 6h
  metricsPort: 9421 # For the agent's metrics and probes, with or without repair.

# The agent's tests of free GPUs, which turn the agent on too, and make it privileged. A new GPU takes no pod until it
# has passed. They use repair.burnInCommand and repair.burnInTimeout, with or without repair.
burnIn:
  enabled: false
  every: 24h # How long a free GPU may go untested. 0 for no such tests.
  # These two count nodes, as repair's limits do.
  maxConcurrent: 3,5% # Nodes that run a routine test at once.
  maxAlikeFailures: 5,1% # If one more fails alike within a day, the test is suspected.

excludeGpus: [] # Indexes, UUIDs or PCI addresses of GPUs to monitor and not offer. A config file can say so for each node.
perGpuResources: null # True honours the config files' resources, and rename and devices under sharing.
auxiliaryResources: [] # Any of gds, gdrcopy and mofed, to give only to pods that request nvidia.com/NAME.
readinessGates: [] # Conditions that must be True before a GPU is in service.
kernelLog: true # Read the kernel's log for the errors that NVML does not report. It adds the capability SYSLOG.
socketGroup: null # The number of the group that may write through the main socket. If null, only root's.
readOnlySocket: true
shareApiWithPods: false # Gives every container that gets a GPU a socket that shows only its own devices.
kindDescriptors:
  configMap: "" # A ConfigMap of the descriptor files that device-codegen writes, whose kinds are then served.
logLevel: null
logFormat: null
extraArgs: []
extraEnv: [] # Each replaces the chart's variable of the same name.

# Pretend GPUs, for a cluster that has none. The default affinity is then left out.
fake:
  enabled: false
  gpus: 8
  profile: null

hostPaths:
  socket: /var/run/nvidia-device-api
  readOnlySocket: /var/run/nvidia-device-api-read-only
  state: /var/lib/nvidia-device-api
  cdi: /var/run/cdi
kubelet:
  rootDir: /var/lib/kubelet # The kubelet's --root-dir, which holds pod-resources.
  devicePluginsDir: /var/lib/kubelet/device-plugins # --root-dir does not move this one.

metrics:
  enabled: true # The probes use the same port, and go with it.
  port: 9420
  holderNames: null # Names the pods that hold GPUs, to whoever can reach the port. By default, with podMonitor or dcgm.
  dcgm: false # Also serves dcgm-exporter's default metrics, under its names.
  networkPolicy:
    enabled: false
    from: [] # Who may reach the ports, as in a NetworkPolicy's ingress rule. With none, only the node's kubelet can.
  podMonitor:
    enabled: false
    interval: 30s
    honorLabels: false # True stores the holder in dcgm's metrics as pod, and false as exported_pod.
    labels: {}
  alerts:
    enabled: false
    labels: {}
  dashboard: # A ConfigMap with a Grafana dashboard of the fleet's health, for Grafana's sidecar to load.
    enabled: false
    labels: {grafana_dashboard: "1"}

nodeSelector: {} # Set one to move over from NVIDIA's plugin node by node.
# With no affinity and no nodeSelector: nodes that feature discovery or the operator has marked as having GPUs.
# It has no default here, so that the chart can tell when you give null or {}, which both mean any node.
# affinity: {}
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
criticalPodQuota: true # A ResourceQuota that limits nothing. Without one, GKE refuses pods of that priority class.
runtimeClassName: null
updateStrategy:
  type: RollingUpdate
# Each container gets its default request of CPU or memory unless you give a request or a limit for it.
resources: {} # The server's. It requests 50m and 128Mi by default.
configManager:
  resources: null # Those of the containers that `config` adds. If null, what you gave the server. By default 10m and 96Mi.
podLabels: {}
podAnnotations: {}
podSecurityContext: {}
# A privileged server takes the driver from the host's files, and not from NVIDIA's runtime. It then starts while a GPU
# needs a reset, and reads MIG devices with any toolkit. Repair, DRA and compatWithCPUManager imply it.
privileged: false
securityContext: {} # Replaces the one that the chart works out.
devicePlugin:
  enableHostNetwork: false
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
