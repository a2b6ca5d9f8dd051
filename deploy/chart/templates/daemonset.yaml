{{- include "node-device-api.adoptValues" . }}
{{- $v := .Values }}
{{- $configMap := include "node-device-api.configMap" . }}
{{- $hasAgent := include "node-device-api.hasAgent" . }}
{{- $repair := include "node-device-api.repairMode" . }}
{{- $usesDra := $v.dra.enabled }}
{{- $hostFolder := include "node-device-api.hostFolder" . }}
{{- $resetsByHand := and $hostFolder (include "node-device-api.isPrivileged" .) }}
{{- /* For the NICs. Not all of /sys, since a read-only mount leaves its submounts, such as the cgroups, writable. */}}
{{- $sysFolders := ternary list (list "bus" "class" "devices" "module") (or $v.fake.enabled (eq (clean $hostFolder) "/")) }}
{{- if and $v.readOnlySocket (eq (clean $v.hostPaths.socket) (clean $v.hostPaths.readOnlySocket)) }}
{{- fail "hostPaths.readOnlySocket must differ from hostPaths.socket" }}
{{- end }}
{{- $kinds := $v.kindDescriptors.configMap }}
{{- $podSecurity := deepCopy ($v.podSecurityContext | default dict) }}
{{- if $v.socketGroup }}
{{- /* A member of the group may give it the socket, with no capability. */}}
{{- $_ := set $podSecurity "supplementalGroups" (append ($podSecurity.supplementalGroups | default list) $v.socketGroup) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "node-device-api.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "node-device-api.selector" . | nindent 6 }}
  updateStrategy: {{ toJson $v.updateStrategy }}
  template:
    metadata:
      labels: {{ merge (include "node-device-api.selector" . | fromYaml) (dict "device.nvidia.com/component" "server") ($v.podLabels | default dict) | toJson }}
      annotations: {{ include "node-device-api.podAnnotations" (list . "nvidia-device-plugin") }}
    spec:
      serviceAccountName: {{ include "node-device-api.fullname" . | quote }}
      automountServiceAccountToken: {{ not (or (empty $configMap) $hasAgent) }}
      priorityClassName: {{ toJson $v.priorityClassName }}
      {{- with $v.runtimeClassName }}
      runtimeClassName: {{ toJson . }}
      {{- end }}
      imagePullSecrets: {{ toJson $v.imagePullSecrets }}
      securityContext: {{ toJson $podSecurity }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ include "node-device-api.tolerations" . }}
      {{- include "node-device-api.affinity" . | nindent 6 }}
      {{- if $v.devicePlugin.enableHostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if $configMap }}
      shareProcessNamespace: true
      initContainers:
        {{- include "node-device-api.configManagerInit" . | nindent 8 }}
      {{- end }}
      containers:
        - name: nvidia-device-plugin
          {{- include "node-device-api.image" . | nindent 10 }}
          command: [nvidia-device-plugin]
          args: {{ toJson $v.extraArgs }}
          env:
            {{- include "node-device-api.serverEnv" . | nindent 12 }}
          {{- if $v.metrics.enabled }}
          ports: [{name: metrics, containerPort: {{ int $v.metrics.port }}}]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 6, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 6, periodSeconds: 5}
          {{- end }}
          resources: {{ include "node-device-api.resources" (list $v.resources "50m" "128Mi") }}
          securityContext:
            {{- include "node-device-api.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- /* The device plugin looks there for a DRA driver of the same GPUs. */}}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry{{ if not $usesDra }}, readOnly: true{{ end }}}
            {{- if $usesDra }}
            {{- /* Its names tell whether the pods in a device plugin's old checkpoint are still on the node. */}}
            - {name: pods, mountPath: /var/lib/kubelet/pods, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- if and $usesDra (or $hasAgent (not $configMap)) }}{{ include "node-device-api.tokenMount" . | nindent 12 }}{{ end }}
            - {name: socket, mountPath: /var/run/nvidia-device-api}
            - {name: state, mountPath: /var/lib/nvidia-device-api}
            - {name: cdi-root, mountPath: /var/run/cdi}
            - {name: tmp, mountPath: /tmp}
            {{- if $v.readOnlySocket }}
            - {name: read-only-socket, mountPath: /var/run/nvidia-device-api-read-only}
            {{- end }}
            {{- if $kinds }}
            - {name: kinds, mountPath: /kinds, readOnly: true}
            {{- end }}
            {{- if $hostFolder }}
            - {name: host-root, mountPath: {{ printf "/host%s" $hostFolder | clean | toJson }}, readOnly: true, mountPropagation: HostToContainer}
            {{- else if not $v.fake.enabled }}
            {{- /* For Fabric Manager's config. A host may lack any folder nearer to it, and may not let one be made. */}}
            - {name: host-usr, mountPath: /host-usr, readOnly: true}
            - {name: host-run-nvidia, mountPath: /host-run-nvidia, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- range $sysFolders }}
            - {name: host-sys-{{ . }}, mountPath: /host-sys/sys/{{ . }}, readOnly: true}
            {{- end }}
            {{- if $resetsByHand }}
            {{- /* A reset writes to /sys, which containerd before 2.0.4 mounts read-only even in a privileged container. */}}
            - {name: sys, mountPath: /sys}
            {{- end }}
        {{- if $configMap }}
            - {name: mps-root, mountPath: /mps}
            - {name: mps-shm, mountPath: /dev/shm}
            {{- include "node-device-api.configMounts" . | nindent 12 }}
        {{- end }}
        {{- if $hasAgent }}
        - name: device-agent
          {{- include "node-device-api.image" . | nindent 10 }}
          command: [device-agent]
          {{- $args := list }}
          {{- if $repair }}{{ $args = include "node-device-api.repairArgs" . | fromJsonArray }}{{ end }}
          {{- if $v.burnIn.enabled }}{{ $args = concat $args (include "node-device-api.burnInArgs" . | fromJsonArray) | uniq }}{{ end }}
          {{- if $v.metrics.enabled }}
          {{- $port := include "node-device-api.agentPort" . }}
          {{- $args = prepend $args (printf "--metrics-bind-address=:%s" $port) }}
          ports: [{name: repair-metrics, containerPort: {{ $port }}}]
          startupProbe: {httpGet: {path: /healthz, port: repair-metrics}, periodSeconds: 2, failureThreshold: 150}
          {{- /* A restart kills a reset that is running, so the agent must have hung for five minutes. */}}
          livenessProbe: {httpGet: {path: /healthz, port: repair-metrics}, timeoutSeconds: 6, periodSeconds: 30, failureThreshold: 10}
          readinessProbe: {httpGet: {path: /readyz, port: repair-metrics}, timeoutSeconds: 6, periodSeconds: 5}
          {{- end }}
          args: {{ toJson $args }}
          env:
            {{- include "node-device-api.nodeName" . | nindent 12 }}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}}
            {{- include "node-device-api.noGpus" . | nindent 12 }}
            {{- if $v.labels.enabled }}
            - {name: LABELS, value: "true"}
            {{- end }}
            {{- if $configMap }}{{ include "node-device-api.configEnv" . | nindent 12 }}{{ end }}
          resources: {{ include "node-device-api.resources" (list $v.agent.resources "20m" "96Mi") }}
          volumeMounts:
            {{- include "node-device-api.tokenMount" . | nindent 12 }}
            - {name: socket, mountPath: /var/run/nvidia-device-api, readOnly: true}
            {{- if $configMap }}{{ include "node-device-api.configMounts" . | nindent 12 }}{{ end }}
          {{- if include "node-device-api.agentRunsCommands" . }}
            {{- include "node-device-api.commandMounts" . | nindent 12 }}
          securityContext: {runAsUser: 0, readOnlyRootFilesystem: true, privileged: true}
          {{- else }}
          {{- /* To signal the server it needs the server's own, as config-manager does. */}}
          securityContext:
            {{- include (ternary "node-device-api.confined" "node-device-api.securityContext" (empty $configMap)) . | nindent 12 }}
          {{- end }}
        {{- else if $configMap }}
        - name: config-manager
          {{- include "node-device-api.configManager" . | nindent 10 }}
          {{- /* The server's own, or AppArmor and SELinux may not let it send the signal. */}}
          securityContext:
            {{- include "node-device-api.securityContext" . | nindent 12 }}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if or $hasAgent (and $usesDra (not $configMap)) }}{{ include "node-device-api.tokenVolume" . | nindent 8 }}{{ end }}
        {{- if include "node-device-api.agentRunsCommands" . }}{{ include "node-device-api.commandVolumes" . | nindent 8 }}{{ end }}
        - {name: device-plugins, hostPath: {path: {{ toJson $v.kubelet.devicePluginsDir }}, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" $v.kubelet.rootDir | clean | toJson }}, type: DirectoryOrCreate}}
        - {name: plugins-registry, hostPath: {path: {{ printf "%s/plugins_registry" $v.kubelet.rootDir | clean | toJson }}, type: DirectoryOrCreate}}
        {{- if $usesDra }}
        - {name: pods, hostPath: {path: {{ printf "%s/pods" $v.kubelet.rootDir | clean | toJson }}, type: Directory}}
        {{- end }}
        - {name: socket, hostPath: {path: {{ toJson $v.hostPaths.socket }}, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ toJson $v.hostPaths.state }}, type: DirectoryOrCreate}}
        - {name: cdi-root, hostPath: {path: {{ toJson $v.hostPaths.cdi }}, type: DirectoryOrCreate}}
        {{- if $v.readOnlySocket }}
        - {name: read-only-socket, hostPath: {path: {{ toJson $v.hostPaths.readOnlySocket }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $kinds }}
        {{- /* Optional, so that a missing one cannot keep the pod, and with it the node's GPUs, away. */}}
        - {name: kinds, configMap: {name: {{ toJson $kinds }}, optional: true}}
        {{- end }}
        {{- if $hostFolder }}
        - {name: host-root, hostPath: {path: {{ toJson $hostFolder }}, type: DirectoryOrCreate}}
        {{- else if not $v.fake.enabled }}
        - {name: host-usr, hostPath: {path: /usr, type: Directory}}
        - {name: host-run-nvidia, hostPath: {path: /run/nvidia, type: DirectoryOrCreate}}
        {{- end }}
        {{- range $sysFolders }}
        - {name: host-sys-{{ . }}, hostPath: {path: /sys/{{ . }}, type: Directory}}
        {{- end }}
        {{- if $resetsByHand }}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        {{- end }}
        {{- if $configMap }}
        - {name: mps-root, hostPath: {path: {{ toJson $v.mps.root }}, type: DirectoryOrCreate}}
        - {name: mps-shm, hostPath: {path: {{ printf "%s/shm" $v.mps.root | clean | toJson }}, type: DirectoryOrCreate}}
        - {name: available-configs, configMap: {name: {{ toJson $configMap }}}}
        - {name: config, emptyDir: {}}
        {{- end }}
