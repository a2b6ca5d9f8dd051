# What `device-deploy render` starts from. tests/e2e/test_chart.py holds this pod and the chart's together.
apiVersion: v1
kind: ServiceAccount
metadata: {name: node-device-api, labels: {app.kubernetes.io/name: node-device-api}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: node-device-api, labels: {app.kubernetes.io/name: node-device-api}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: node-device-api, labels: {app.kubernetes.io/name: node-device-api}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-device-api}
subjects:
  - {kind: ServiceAccount, name: node-device-api}
---
# For OpenShift, which admits a privileged pod only so.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: node-device-api, labels: {app.kubernetes.io/name: node-device-api}}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: node-device-api, labels: {app.kubernetes.io/name: node-device-api}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-device-api}
subjects:
  - {kind: ServiceAccount, name: node-device-api}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-device-api, labels: {app.kubernetes.io/name: node-device-api}}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: node-device-api}
  updateStrategy: {type: RollingUpdate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: node-device-api, device.nvidia.com/component: server}
      annotations: {kubectl.kubernetes.io/default-container: nvidia-device-plugin}
    spec:
      serviceAccountName: node-device-api
      priorityClassName: system-node-critical
      # Off the node while the operator has paused its GPU clients. An older operator sets no such label.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}]
              - matchExpressions: [{key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"]}]
      tolerations:
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: toolkit-validation
          command:
            - sh
            - -c
            - >-
              cd /run/nvidia/validations; echo "Waiting for the GPU Operator to validate the driver and the toolkit";
              while [ ! -f driver-ready ] || [ ! -f toolkit-ready ]; do sleep 1; done
          env:
            - &no-gpus {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext: {privileged: true}
          volumeMounts:
            - &validations {name: validations, mountPath: /run/nvidia/validations, readOnly: true}
        - name: config-manager-init
          command: [config-manager]
          env:
            - &node {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
            - &source {name: CONFIG_FILE_SRCDIR, value: /available-configs}
            - &destination {name: CONFIG_FILE_DST, value: /config/config.yaml}
            - *no-gpus
            - {name: ONESHOT, value: "true"}
            - {name: SEND_SIGNAL, value: "false"}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: nvidia-device-plugin
          command: [nvidia-device-plugin]
          env:
            - *node
            - {name: NVIDIA_DEVICE_API_TARGET, value: "unix:///var/run/nvidia-device-api/device-api.sock"}
            - name: DEVICE_API_READ_ONLY_BIND_ADDRESS
              value: unix:///var/run/nvidia-device-api-read-only/device-api.sock
            - {name: DEVICE_API_DATASTORE_ENDPOINT, value: "sqlite:///var/lib/nvidia-device-api/state.db"}
            - {name: DEVICE_API_POD_RESOURCES_SOCKET, value: /var/lib/kubelet/pod-resources/kubelet.sock}
            - {name: DEVICE_API_METRICS_BIND_ADDRESS, value: ":9420"}
            - {name: DEVICE_API_DRIVER_REPORT, value: /run/nvidia/validations/driver-ready}
            - {name: PASS_DEVICE_SPECS, value: "true"}
            - {name: MPS_ROOT, value: /run/nvidia/mps}
            # NVIDIA's runtime refuses a container that asks for every GPU while one of them needs a reset.
            - *no-gpus
            - {name: DEVICE_API_HOST_ROOT, value: /host}
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 6, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 6, periodSeconds: 5}
          securityContext: &privileged {runAsUser: 0, readOnlyRootFilesystem: true, privileged: true}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry, readOnly: true}
            - {name: socket, mountPath: /var/run/nvidia-device-api}
            - {name: read-only-socket, mountPath: /var/run/nvidia-device-api-read-only}
            - {name: state, mountPath: /var/lib/nvidia-device-api}
            - {name: cdi-root, mountPath: /var/run/cdi}
            - {name: tmp, mountPath: /tmp}
            - {name: mps-root, mountPath: /mps}
            - {name: mps-shm, mountPath: /dev/shm}
            - *validations
            - {name: host-root, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # A reset writes to /sys, which containerd before 2.0.4 mounts read-only even in a privileged container.
            - {name: sys, mountPath: /sys}
        - name: config-manager
          command: [config-manager]
          env: [*node, *source, *destination, *no-gpus]
          # AppArmor and SELinux do not let a confined process signal a privileged one.
          securityContext: *privileged
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: DirectoryOrCreate}}
        - {name: plugins-registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: /var/run/nvidia-device-api, type: DirectoryOrCreate}}
        - {name: read-only-socket, hostPath: {path: /var/run/nvidia-device-api-read-only, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/nvidia-device-api, type: DirectoryOrCreate}}
        - {name: cdi-root, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: mps-root, hostPath: {path: /run/nvidia/mps, type: DirectoryOrCreate}}
        - {name: mps-shm, hostPath: {path: /run/nvidia/mps/shm, type: DirectoryOrCreate}}
        - {name: validations, hostPath: {path: /run/nvidia/validations, type: DirectoryOrCreate}}
        - {name: host-root, hostPath: {path: /, type: DirectoryOrCreate}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
