# A pod that gives the plugin what the GPU Operator's gives it, and no more: a shell, no folder for a socket or state,
# and the host at /host. `device-deploy transform` fills it in.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: stand-in, namespace: gpu-operator}
spec:
  selector:
    matchLabels: {app: stand-in}
  template:
    metadata:
      labels: {app: stand-in}
    spec:
      serviceAccountName: node-device-api
      initContainers:
        - {name: toolkit-validation, command: ["true"]}
        - name: config-manager-init
          command: [config-manager]
          env:
            - &node {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - &no-kubeconfig {name: KUBECONFIG, value: ""}
            - &source {name: CONFIG_FILE_SRCDIR, value: /available-configs}
            - &destination {name: CONFIG_FILE_DST, value: /config/config.yaml}
            - {name: ONESHOT, value: "true"}
            - {name: SEND_SIGNAL, value: "false"}
            - {name: SIGNAL, value: ""}
            - {name: PROCESS_TO_SIGNAL, value: ""}
      containers:
        - name: nvidia-device-plugin
          command: [/bin/sh, -c]
          args: ["set -e; command -v lsmod; command -v grep; touch scratch-file; exec nvidia-device-plugin"]
          volumeMounts:
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: cdi, mountPath: /var/run/cdi}
        - name: config-manager
          command: [config-manager]
          env:
            - *node
            - *no-kubeconfig
            - *source
            - *destination
            - {name: ONESHOT, value: "false"}
            - {name: SIGNAL, value: "1"}
            - {name: PROCESS_TO_SIGNAL, value: nvidia-device-plugin}
      volumes:
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: host, hostPath: {path: /}}
        - {name: cdi, hostPath: {path: /var/run/cdi}}
