# Values for a fleet that trains models. docs/guides/install.md walks through the install:
#
#   helm install gpus deploy/chart -n gpus --create-namespace -f deploy/chart/values-production.yaml \
#       --set image.repository=REGISTRY/node-device-api
#
# The cluster needs Kubernetes 1.31 or later, and the Prometheus Operator's kinds PodMonitor and PrometheusRule.
# Without those kinds, add: --set metrics.podMonitor.enabled=false,metrics.alerts.enabled=false
#
# As it stands, this file takes a faulty GPU out of service and tells you. It evicts no pod, resets no GPU and asks for
# no reboot. A line marked "Opt in" is off until you change it. Put your changes in a second file, after this one.

nodeSelector: {} # Empty takes the nodes that the GPU Operator or Node Feature Discovery has labelled. With neither, set it.
privileged: true # The server loads the host's driver itself, so it starts even while one GPU needs a reset.
shareApiWithPods: true # A job can ask whether its own GPUs are healthy, and save a checkpoint when one fails.

agent:
  enabled: true # Shows GPUs to kubectl, and labels and taints bad nodes. It takes cluster-wide rights.
labels:
  enabled: true # Sets nvidia.com/gpu.product and the like. It leaves alone the labels that NVIDIA's labeller has set.

repair:
  enabled: true # With dryRun, it only records what it would do: see `device-ctl --cluster repair status`.
  dryRun: true # Opt in with false: a privileged agent then EVICTS a faulty GPU's pods and RESETS the GPU.
  noReboots: true # Opt in with false, once kured runs on the GPU nodes. Until then, a reboot is left to a person.

burnIn:
  enabled: false # Opt in: a privileged agent tests free GPUs, and a new or rebooted GPU takes no pod until it passes.

# Null leaves each of these to the config file, as in NVIDIA's chart.
deviceListStrategy: null # Opt in with cdi-cri, if your nodes have what CDI needs. Pods then need no NVIDIA runtime.
gdsEnabled: null # Opt in with true, if the nodes load nvidia_fs: every GPU pod gets GPUDirect Storage.
gdrcopyEnabled: null # Opt in with true, if the nodes load gdrdrv: every GPU pod gets GDRCopy.
mofedEnabled: null # Opt in with true, unless another plugin does this: every GPU pod gets the InfiniBand devices.

metrics:
  podMonitor:
    enabled: true # Prometheus scrapes every node. The metrics then name the pods that hold GPUs.
    labels: {} # What your Prometheus selects by. kube-prometheus-stack wants {release: ITS_RELEASE_NAME}.
  alerts:
    enabled: true # Alerts for a GPU that is out or degraded, a bad network port, and a server that is down.
    labels: {} # If empty, the PodMonitor's.
  dashboard:
    enabled: true # A ConfigMap with a dashboard of the fleet's health, for Grafana's sidecar to load.
  dcgm: false # Opt in when you remove dcgm-exporter. With both, a sum over its metrics counts each GPU twice.
  networkPolicy:
    enabled: false # Opt in if tenants must not see each other's pod names: the metrics port has no authentication.
    from: # Who may then scrape. Name your Prometheus's namespace.
      - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

updateStrategy:
  rollingUpdate:
    maxUnavailable: 10% # With the default of 1, one broken node stalls an upgrade. Running pods keep their GPUs.
