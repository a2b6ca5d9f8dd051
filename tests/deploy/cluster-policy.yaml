apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata:
  name: cluster-policy
spec:
  cdi:
    enabled: true
  daemonsets:
    labels:
      team: platform
    annotations:
      example.com/owner: Zoë
    priorityClassName: system-node-critical
    rollingUpdate:
      maxUnavailable: "2"
    tolerations:
      - key: dedicated
        operator: Exists
  devicePlugin:
    repository: docker.io/library
    image: node-device-api
    version: 0.3.0
    config:
      name: plugin.configs
      default: whole
    env:
      - name: DEVICE_API_FAKE_GPUS
        value: "4"
  driver:
    enabled: true
  gdrcopy:
    enabled: true
  gds:
    enabled: true
  mig:
    strategy: none
  validator:
    image: localhost/busybox:lab
status:
  namespace: gpu-operator
  state: ready
