{{- include "node-device-api.adoptValues" . }}
{{- $v := .Values }}
{{- if $v.mps.daemon }}
{{- $configMap := include "node-device-api.configMap" . }}
{{- if not $configMap }}{{ fail "mps.daemon needs config.map or config.name, whose files say what is shared" }}{{ end }}
{{- $name := printf "%s-mps" (include "node-device-api.fullname" . | trunc 59 | trimSuffix "-") }}
{{- $selector := dict "app.kubernetes.io/name" (printf "%s-mps" (include "node-device-api.name" . | trunc 59)) "app.kubernetes.io/instance" .Release.Name }}
{{- $shared := list "MIG_STRATEGY" "DEVICE_API_EXCLUDE_GPUS" "DEVICE_API_PER_GPU_RESOURCES" "CONFIG_FILE" "NVIDIA_MIG_MONITOR_DEVICES" }}
{{- /* The flags for those variables, each with its value if that is the next argument. */}}
{{- $sharedArgs := list }}
{{- $isShared := false }}
{{- range $v.extraArgs }}
  {{- if hasPrefix "-" . }}{{ $isShared = regexMatch "^--?(mig-strategy|exclude-gpus|per-gpu-resources|config-file)(=|$)" . }}{{ end }}
  {{- if $isShared }}{{ $sharedArgs = append $sharedArgs . }}{{ end }}
{{- end }}
{{- $privileged := dict "runAsUser" 0 "readOnlyRootFilesystem" true "privileged" true }}
{{- $hasAgent := include "node-device-api.hasAgent" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote $name }}
  namespace: {{ include "node-device-api.namespace" . | quote }}
  labels: {{ toJson $selector }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  updateStrategy: {{ toJson $v.updateStrategy }}
  template:
    metadata:
      labels: {{ merge (deepCopy $selector) ($v.podLabels | default dict) | toJson }}
      annotations: {{ include "node-device-api.podAnnotations" (list . "mps-control-daemon") }}
    spec:
      serviceAccountName: {{ include "node-device-api.fullname" . | quote }}
      automountServiceAccountToken: {{ not $hasAgent }}
      {{- /* If all hangs, quitting takes 11 s, and so does the compute mode of each of 16 GPUs. One stop may follow another. */}}
      terminationGracePeriodSeconds: 400
      priorityClassName: {{ toJson $v.priorityClassName }}
      {{- with $v.runtimeClassName }}
      runtimeClassName: {{ toJson . }}
      {{- end }}
      imagePullSecrets: {{ toJson $v.imagePullSecrets }}
      nodeSelector: {{ merge (dict "nvidia.com/mps.capable" "true") ($v.nodeSelector | default dict) | toJson }}
      tolerations: {{ include "node-device-api.tolerations" . }}
      {{- include "node-device-api.affinity" . | nindent 6 }}
      {{- /* MPS tells its clients apart by their processes on the host. */}}
      {{- if eq (toString $v.mps.enableHostPID) "false" }}
      shareProcessNamespace: true
      {{- else }}
      hostPID: true
      {{- end }}
      initContainers:
        - name: mount-shm
          {{- include "node-device-api.image" . | nindent 10 }}
          command: [mps-control-daemon, mount-shm]
          env:
            {{- include "node-device-api.noGpus" . | nindent 12 }}
          resources: {{ include "node-device-api.resources" (list $v.mps.resources "10m" "32Mi") }}
          securityContext: {{ toJson $privileged }}
          volumeMounts: [{name: mps-root, mountPath: /mps, mountPropagation: Bidirectional}]
        {{- include "node-device-api.configManagerInit" . | nindent 8 }}
      containers:
        - name: mps-control-daemon
          {{- include "node-device-api.image" . | nindent 10 }}
          command: [mps-control-daemon]
          args: {{ toJson $sharedArgs }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- /* It must come to the same resources as the server. */}}
            {{- range include "node-device-api.serverEnv" . | fromYamlArray }}
            {{- if has .name $shared }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
          resources: {{ include "node-device-api.resources" (list $v.mps.resources "50m" "128Mi") }}
          readinessProbe: {exec: {command: [test, -e, /mps/.ready]}, periodSeconds: 5}
          securityContext: {{ toJson $privileged }}
          volumeMounts:
            - {name: mps-root, mountPath: /mps}
            - {name: mps-shm, mountPath: /dev/shm}
            {{- include "node-device-api.configMounts" . | nindent 12 }}
        - name: config-manager
          {{- include "node-device-api.configManager" . | nindent 10 }}
            - {name: PROCESS_TO_SIGNAL, value: mps-control-daemon}
          securityContext: {{ toJson $privileged }}
      volumes:
        - {name: mps-root, hostPath: {path: {{ toJson $v.mps.root }}, type: DirectoryOrCreate}}
        - {name: mps-shm, hostPath: {path: {{ printf "%s/shm" $v.mps.root | clean | toJson }}, type: DirectoryOrCreate}}
        - {name: available-configs, configMap: {name: {{ toJson $configMap }}}}
        - {name: config, emptyDir: {}}
        {{- if $hasAgent }}{{ include "node-device-api.tokenVolume" . | nindent 8 }}{{ end }}
{{- end }}
