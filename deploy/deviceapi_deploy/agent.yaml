# What `device-deploy agent` starts from. `render --agent` puts the same container into our own pod.
apiVersion: v1
kind: ServiceAccount
metadata: {name: device-agent, labels: {app.kubernetes.io/name: device-agent}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: device-agent, labels: {app.kubernetes.io/name: device-agent}}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: device-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: device-agent}
    spec:
      serviceAccountName: device-agent
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: device.nvidia.com/unhealthy, operator: Exists, effect: NoSchedule}
      containers:
        - name: device-agent
          command: [device-agent]
          args: ["--metrics-bind-address=:9421"]
          ports: [{name: repair-metrics, containerPort: 9421}]
          startupProbe: {httpGet: {path: /healthz, port: repair-metrics}, periodSeconds: 2, failureThreshold: 150}
          # A restart kills a reset that is running, so the agent must have hung for five minutes.
          livenessProbe: {httpGet: {path: /healthz, port: repair-metrics}, timeoutSeconds: 6, periodSeconds: 30, failureThreshold: 10}
          readinessProbe: {httpGet: {path: /readyz, port: repair-metrics}, timeoutSeconds: 6, periodSeconds: 5}
          resources: {requests: {cpu: 20m, memory: 96Mi}}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: socket, mountPath: /var/run/nvidia-device-api, readOnly: true}
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        - {name: socket, hostPath: {path: /var/run/nvidia-device-api, type: DirectoryOrCreate}}
---
# What --repair and --burn-in both add to that pod and container.
args: [--host-root=/host]
securityContext: {runAsUser: 0, readOnlyRootFilesystem: true, privileged: true}
volumeMounts:
  - {name: repair-jobs, mountPath: /tmp}
  - {name: repair-host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
  - {name: repair-root, mountPath: /driver-root}
  - {name: host-sys, mountPath: /sys}
volumes:
  - {name: repair-jobs, hostPath: {path: /var/run/nvidia-device-api-repair, type: DirectoryOrCreate}}
  - {name: repair-host, hostPath: {path: /, type: Directory}}
  # Each command mounts the driver's current root on this empty folder.
  - {name: repair-root, emptyDir: {}}
  - {name: host-sys, hostPath: {path: /sys, type: Directory}}
---
# What --repair alone adds.
args: [--repair, --host-proc=/host-proc, --reboot-sentinel=/reboot/reboot-required]
volumeMounts:
  - {name: host-proc, mountPath: /host-proc, readOnly: true}
  - {name: reboot, mountPath: /reboot}
volumes:
  - {name: host-proc, hostPath: {path: /proc, type: Directory}}
  - {name: reboot, hostPath: {path: /var/run, type: DirectoryOrCreate}}
