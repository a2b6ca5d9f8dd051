CONFIG_LABEL = "nvidia.com/device-plugin.config"
CONFIGS = {
    "whole": "version: v1\n",
    "sliced": "version: v1\nsharing:\n  timeSlicing:\n    resources: [{name: nvidia.com/gpu, replicas: 3}]\n",
}
MPS_CONFIG = "version: v1\nsharing:\n  mps:\n    resources: [{name: nvidia.com/gpu, replicas: 2}]\n"
