# The chart refuses a misspelt value. docs/reference/values.md is generated from these comments, by `make reference`.

## The image

image:
  # Where you pushed your build of deploy/Dockerfile. No image is published.
  repository: node-device-api
  # A tag, or a sha256: digest. If it is empty, the chart's appVersion is used.
  tag: ""
  # The containers' imagePullPolicy.
  pullPolicy: IfNotPresent
# The pods' imagePullSecrets, for a private registry.
imagePullSecrets: []

## The device plugin
# These values have the same names and meanings as in NVIDIA's chart. A value overrides the config file, and null
# leaves the choice to that file. See docs/configuration.md.

# How MIG devices are offered: none (the server's default), single (as nvidia.com/gpu) or mixed (a resource for each
# profile).
migStrategy: null
# How the container runtime learns a container's devices: any of envvar (the server's default), volume-mounts,
# cdi-annotations and cdi-cri. Prefer cdi-cri if the runtime has CDI on.
deviceListStrategy: null
# How devices are named to the runtime: uuid (the server's default) or index.
deviceIDStrategy: null
# How GPUs are found: auto (the server's default) or nvml. The server refuses tegra.
deviceDiscoveryStrategy: null
# Whether the server exits if it cannot open the driver at its start (its default), rather than keep trying.
failOnInitError: null
# True gives GDRCopy to every container that gets a GPU.
gdrcopyEnabled: null
# True gives GPUDirect Storage to every container that gets a GPU.
gdsEnabled: null
# True gives every RDMA device to every container that gets a GPU.
mofedEnabled: null
# Where the driver is installed on the host, such as /run/nvidia/driver. If it is null and the server mounts the host's
# files, the server looks in the usual places.
nvidiaDriverRoot: null
# The host folder that holds the driver's dev folder, if that is not the driver root.
nvidiaDevRoot: null
# Whether the kubelet is told each container's device nodes, so that a reload of systemd cannot take them from a pod.
# If it is null, the kubelet is told unless only a config file moves the driver root. True also makes the server
# privileged, which protects the server's own access in the same way.
compatWithCPUManager: null
cdi:
  # The program on the host that CDI specs run as their hook. The server's default is /usr/bin/nvidia-ctk.
  nvidiaHookPath: null
  # The server's --cdi-feature-flags, separated by commas.
  featureFlags: null

## Config files
# A config file sets up sharing, health checks and more. The label nvidia.com/device-plugin.config picks one file for
# each node. See docs/configuration.md.

config:
  # The name of a ConfigMap of your own, with one config file under each key. Set this or config.map.
  name: ""
  # The config files' texts by name, from which the chart makes a ConfigMap.
  map: {}
  # The name of the file for nodes that do not have the label.
  default: ""
  # What a node uses if it has no label and there is no default. The first that fits wins: named (the file called
  # default), single (the only file) or empty (no file).
  fallbackStrategies: [named, single]

## Sharing by MPS
# A config file says which GPUs are shared. See docs/mps.md.

mps:
  # The host folder in which the MPS control daemon keeps its pipes and shared memory.
  root: /run/nvidia/mps
  # Runs the MPS control daemon, privileged, on the nodes that have the label nvidia.com/mps.capable=true.
  daemon: false
  # The daemon's requests and limits. By default it requests 50m and 128Mi.
  resources: {}

## The agent and the controller

agent:
  # Runs device-agent beside each server. It shows the GPUs to kubectl, reports their health on the Node, and takes
  # cordons from the cluster. It needs cluster-wide rights. See docs/fleet.md.
  enabled: false
  # Installs the CustomResourceDefinitions of Gpu, GpuNode and Nic. Only one release in a cluster can have them.
  definitions: true
  # The agent's requests and limits. By default it requests 20m and 96Mi.
  resources: {}
controller:
  # Runs device-controller, which marks a node's GPUs Unknown when its agent stops reporting. It runs only if the agent
  # does. See docs/device-controller.md.
  enabled: true
  # The replicas elect a leader, and the others stand by.
  replicas: 2
  # Limits its requests to the API server when many nodes stop reporting at once. The default is 50.
  requestsPerSecond: null
  # The controller's requests and limits. By default it requests 20m and 160Mi.
  resources: {}
  # Where it runs. By default it takes any Linux node, and prefers one with no GPUs.
  nodeSelector: {}
  # If this is null, it has the tolerations of the server's pod. It always tolerates device.nvidia.com/unhealthy.
  tolerations: null
labels:
  # Has the agent put the labels of NVIDIA's GPU feature discovery, such as nvidia.com/gpu.product, on each Node. It
  # turns the agent on too. See docs/labels.md.
  enabled: false

## Dynamic Resource Allocation
# The chart also takes the values of NVIDIA's DRA chart, such as kubeletPlugin. See docs/dra.md.

dra:
  # Makes the server a DRA driver in place of a device plugin. It needs Kubernetes 1.34 and CDI. Drain a node before
  # you change this for it.
  enabled: false
  # The DeviceClasses to create, each as NAME.nvidia.com. Only one release in a cluster can have each.
  classes: [gpu, mig, shared-gpu, shared-mig, gds, gdrcopy, mofed]
  # Refuses a claim at its creation, anywhere in the cluster, if the server would not be able to prepare it.
  validateClaims: true
  # Taints a device that is out of service, rather than leave it out of the ResourceSlice. The cluster must keep device
  # taints.
  taints: false

## Automatic repair
# The three limits that count nodes each take a number, a share of the fleet, or both for the larger of the two. See
# docs/automatic-repair.md.

repair:
  # Has the agent drain and reset faulty GPUs, or ask for a reboot. It turns the agent on too. The agent may then evict
  # its node's pods, and both it and the server are privileged.
  enabled: false
  # With repair.enabled, the agent only records what it would do, and gets no further rights.
  dryRun: false
  # The shell command that resets a GPU, which gets $GPU_UUID and $GPU_INDEX. If it is empty, the agent runs the
  # driver's nvidia-smi --gpu-reset.
  resetCommand: ""
  # A shell command, with the same variables, that a repaired GPU must pass before it returns to service. With
  # burnIn.enabled, it replaces the built-in test.
  burnInCommand: ""
  # The file on the host that the agent creates to ask kured for a reboot.
  rebootSentinel: /var/run/reboot-required
  # If this is true, the agent never asks for a reboot, and leaves a GPU that needs one to a person.
  noReboots: false
  # How many attempts one GPU gets in 24 hours before it is left to a person. An attempt is a reset, a request for a
  # reboot, or a drain that led to neither.
  maxAttempts: 2
  # How many nodes may repair at once. Each node repairs one GPU at a time.
  maxConcurrentRepairs: 3
  # How many nodes may evict, reset or ask for a reboot in an hour. One more stops all repair until you resume it.
  maxRepairsPerHour: 10,1%
  # On how many nodes a repair may fail in an hour. One more stops all repair until you resume it.
  maxFailuresPerHour: 3,0.5%
  # How long the agent evicts a GPU's pods before it asks for a person.
  drainTimeout: 30m
  # How long the reset command may run before it is killed.
  resetTimeout: 5m
  # How long a test may run before it is killed.
  burnInTimeout: 30m
  # How long the agent waits for a reboot before it asks for a person.
  rebootTimeout: 6h
  # The port of the agent's metrics and probes, with or without repair.
  metricsPort: 9421

## Burn-in
# Burn-in uses repair.burnInCommand and repair.burnInTimeout, with or without repair. Its two limits count nodes, in
# the same form as repair's. See docs/burn-in.md.

burnIn:
  # Has the agent test free GPUs. A new GPU takes no pod until it has passed. It turns the agent on too, and makes it
  # privileged.
  enabled: false
  # How often a free GPU is tested again. 0 turns these routine tests off.
  every: 24h
  # How many nodes may run a routine test at once.
  maxConcurrent: 3,5%
  # How many nodes may fail the test for the same reason in a day. After one more, the test itself is suspected, and
  # routine tests stop.
  maxAlikeFailures: 5,1%

## The server

# GPUs to monitor and not offer to pods, by index, UUID or PCI address. A config file can set this for each node. See
# docs/per-gpu.md.
excludeGpus: []
# True honours the config files' settings for single GPUs: resources, and rename and devices under sharing.
perGpuResources: null
# Any of gds, gdrcopy and mofed. Each is offered as the resource nvidia.com/NAME, and given only to pods that request it.
auxiliaryResources: []
# The types of conditions that your own programs must set to True before a GPU is in service. See docs/repair.md.
readinessGates: []
# Reads the kernel's log, for the errors that NVML does not report. It adds the capability SYSLOG.
kernelLog: true
# The number of the group whose members may use the main socket, and so can take GPUs out of service. If it is null,
# that is root's group.
socketGroup: null
# Serves a second socket, on which any user may get, list and watch.
readOnlySocket: true
# Gives every container that gets a GPU a socket that shows only its own devices. this_pod() needs it. See docs/jobs.md.
shareApiWithPods: false
kindDescriptors:
  # A ConfigMap of the descriptor files that device-codegen writes. The server serves their kinds too. See
  # docs/new-kinds.md.
  configMap: ""
# One of debug, info (the server's default), warning and error.
logLevel: null
# Either text (the server's default) or json.
logFormat: null
# More flags for the server. See docs/reference/flags.md.
extraArgs: []
# More environment variables for the server, as in a container's env. Each replaces the chart's variable of that name.
extraEnv: []

## Simulated GPUs

fake:
  # Serves simulated GPUs, so that you can try the product on a cluster that has none. The default affinity is then
  # left out. With a CDI strategy, pods get device nodes that are /dev/null.
  enabled: false
  # How many GPUs each node has.
  gpus: 8
  # The simulated hardware, as device-fake-server's --profile names it. The default is h100. See docs/testing.md.
  profile: null

## Folders on the host

hostPaths:
  # The folder of the main socket.
  socket: /var/run/nvidia-device-api
  # The folder of the read-only socket.
  readOnlySocket: /var/run/nvidia-device-api-read-only
  # The folder of the server's database.
  state: /var/lib/nvidia-device-api
  # The folder in which the container runtime looks for CDI specs.
  cdi: /var/run/cdi
kubelet:
  # The kubelet's --root-dir, which holds pod-resources. If it is wrong, the server does not know who holds each GPU.
  rootDir: /var/lib/kubelet
  # The folder of the device plugins' sockets. The kubelet's --root-dir does not move it.
  devicePluginsDir: /var/lib/kubelet/device-plugins

## Metrics and alerts
# See docs/reference/metrics.md.

metrics:
  # Serves Prometheus metrics. The liveness and readiness probes use the same port, so false removes them too.
  enabled: true
  # The port of the server's metrics and probes. It has no authentication.
  port: 9420
  # Whether metrics name the pods that hold GPUs, to whoever can reach the port. If it is null, they do when
  # metrics.podMonitor or metrics.dcgm is on.
  holderNames: null
  # Also serves dcgm-exporter's default metrics, under their own names. See docs/metrics.md.
  dcgm: false
  networkPolicy:
    # Creates a NetworkPolicy that restricts who can reach the metrics ports.
    enabled: false
    # Who may reach them, as in a NetworkPolicy's ingress rule. If it is empty, only the node's kubelet can.
    from: []
  podMonitor:
    # Creates a PodMonitor for the Prometheus Operator.
    enabled: false
    # How often Prometheus scrapes.
    interval: 30s
    # In dcgm-exporter's metrics, true stores a GPU's holder under the label pod, and false under exported_pod.
    honorLabels: false
    # Labels for the PodMonitor, to match your Prometheus's podMonitorSelector.
    labels: {}
  alerts:
    # Creates a PrometheusRule with the chart's alerts.
    enabled: false
    # Labels for the PrometheusRule, to match your Prometheus's ruleSelector.
    labels: {}
  dashboard:
    # Creates a ConfigMap with a Grafana dashboard of the fleet's health.
    enabled: false
    # The labels by which Grafana's sidecar finds that ConfigMap.
    labels: {grafana_dashboard: "1"}

## The server's pod
# No container has a default limit. Each gets its default request of CPU or memory unless you give a request or a limit
# for that resource. See docs/deployment.md.

# The nodes to run on. Set it to move over from NVIDIA's plugin node by node.
nodeSelector: {}
# With neither affinity nor nodeSelector, the pod runs on nodes that have the label nvidia.com/gpu.present, or Node
# Feature Discovery's pci-10de, pci-0300_10de or pci-0302_10de label. Both null and {} mean any node. It is left unset
# so that the chart can tell when you give one of those.
# affinity: {}

# Yours replace these defaults. The chart always adds a toleration of the agent's taint, device.nvidia.com/unhealthy.
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# The pod's priority class.
priorityClassName: system-node-critical
# Creates a ResourceQuota that limits nothing. Without one, GKE refuses pods of that priority class.
criticalPodQuota: true
# Set this to nvidia if NVIDIA's runtime is not the nodes' default, unless the server is privileged.
runtimeClassName: null
updateStrategy:
  # The type of the DaemonSet's updateStrategy. You can give its other fields too.
  type: RollingUpdate
# The server's requests and limits. By default it requests 50m and 128Mi.
resources: {}
configManager:
  # The requests and limits of the containers that pick a config file. If this is null, they get what you gave the
  # server. By default they request 10m and 96Mi.
  resources: null
# More labels for the pod.
podLabels: {}
# More annotations for the pod.
podAnnotations: {}
# The pod's securityContext.
podSecurityContext: {}
# A privileged server takes the driver from the host's files, and not from NVIDIA's runtime. It can then start while a
# GPU needs a reset, and read MIG devices with any toolkit. Repair, DRA and compatWithCPUManager imply it.
privileged: false
# Replaces the securityContext that the chart works out for the server's container.
securityContext: {}
devicePlugin:
  # Runs the pod in the host's network namespace.
  enableHostNetwork: false

## Names

# Replaces the chart's name in the objects' names and labels.
nameOverride: ""
# Replaces the objects' whole name, which is otherwise RELEASE-node-device-api.
fullnameOverride: ""
# Puts the objects in this namespace, in place of the release's.
namespaceOverride: ""
