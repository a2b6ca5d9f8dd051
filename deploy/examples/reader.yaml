# An agent that only reads: any user, no token, and the read-only socket's folder.
# It prints each change of a GPU. Put in your own image and command.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpu-reader}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-reader}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-reader}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.present: "true"} # The GPU Operator sets this. Without it, use a label of your own.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: device.nvidia.com/unhealthy, operator: Exists, effect: NoSchedule}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      terminationGracePeriodSeconds: 2
      containers:
        - name: agent
          image: node-device-api:0.3.0
          command: [device-ctl, get, gpus, --watch]
          env:
            - {name: NVIDIA_DEVICE_API_TARGET, value: "unix:///device-api/device-api.sock"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # The image would ask NVIDIA's runtime for every GPU.
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            # The folder, not the socket: a restarted server makes a new one.
            - {name: device-api, mountPath: /device-api, readOnly: true}
      volumes:
        - {name: device-api, hostPath: {path: /var/run/nvidia-device-api-read-only, type: DirectoryOrCreate}}
