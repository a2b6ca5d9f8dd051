# An agent that may write, to the GPUs through the main socket and to its Node through the cluster.
# Install the server with socketGroup=2400. The command is examples/node_condition.py; put in your own:
#
#   kubectl create namespace gpu-agents
#   kubectl create configmap gpu-writer -n gpu-agents --from-file examples/node_condition.py
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpu-writer, namespace: gpu-agents}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpu-writer}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # An agent that drains GPUs, as examples/xid_agent.py does, also needs:
  # - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  # - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  # - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpu-writer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-writer}
subjects:
  - {kind: ServiceAccount, name: gpu-writer, namespace: gpu-agents}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpu-writer, namespace: gpu-agents}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-writer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-writer}
    spec:
      serviceAccountName: gpu-writer
      nodeSelector: {nvidia.com/gpu.present: "true"} # The GPU Operator sets this. Without it, use a label of your own.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: device.nvidia.com/unhealthy, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        supplementalGroups: [2400]
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: node-device-api:0.3.0
          command: [python, /agent/node_condition.py]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_DEVICE_API_TARGET, value: "unix:///device-api/device-api.sock"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # The image would ask NVIDIA's runtime for every GPU.
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            # A read-only mount still lets it call the socket, and keeps it from replacing that.
            - {name: device-api, mountPath: /device-api, readOnly: true}
            - {name: agent, mountPath: /agent}
      volumes:
        - {name: device-api, hostPath: {path: /var/run/nvidia-device-api, type: DirectoryOrCreate}}
        - {name: agent, configMap: {name: gpu-writer}}
