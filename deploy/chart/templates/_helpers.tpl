{{/* Helm shares these names among a chart, its parent and its siblings, so they have the chart's whole name. */}}
{{- define "node-device-api.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "node-device-api.fullname" -}}
{{- $name := include "node-device-api.name" . -}}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{ .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "node-device-api.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "node-device-api.selector" -}}
app.kubernetes.io/name: {{ include "node-device-api.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a dict of root and, optionally, labels and isClusterWide. */}}
{{- define "node-device-api.metadata" -}}
name: {{ include "node-device-api.fullname" .root | quote }}
{{- if not .isClusterWide }}
namespace: {{ include "node-device-api.namespace" .root | quote }}
{{- end }}
labels: {{ merge (include "node-device-api.selector" .root | fromYaml) (.labels | default dict) | toJson }}
{{- end }}

{{- define "node-device-api.image" -}}
{{- if regexMatch "/(k8s-device-plugin|dra-driver-nvidia-gpu|k8s-dra-driver-gpu)$" .Values.image.repository -}}
{{- fail "image.repository is NVIDIA's plugin; set it to your build of deploy/Dockerfile" -}}
{{- end -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s%s%s" .Values.image.repository (ternary "@" ":" (hasPrefix "sha256:" $tag)) $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
{{- end }}

{{/* The name of the ConfigMap of config files, or nothing. */}}
{{- define "node-device-api.configMap" -}}
{{- $config := .Values.config -}}
{{- if and $config.name $config.map -}}
{{- fail "config.name and config.map are both set; keep one" -}}
{{- else if and $config.map $config.default (not (hasKey $config.map $config.default)) -}}
{{- fail (printf "config.default: %q is not a key of config.map" $config.default) -}}
{{- else if $config.map -}}
{{ include "node-device-api.fullname" . }}
{{- else if $config.name -}}
{{ $config.name }}
{{- else if $config.default -}}
{{- fail "config.default is set, but neither config.name nor config.map is" -}}
{{- end -}}
{{- end }}

{{/* Each config's section `sharing`, by name, as JSON. A ConfigMap of the user's own is read from the cluster. */}}
{{- define "node-device-api.sharings" -}}
{{- $configs := .Values.config.map -}}
{{- with .Values.config.name }}{{ $configs = (lookup "v1" "ConfigMap" (include "node-device-api.namespace" $) .).data }}{{ end -}}
{{- $sharings := dict -}}
{{- range $name, $config := $configs -}}
  {{- if kindIs "string" $config }}{{ $config = fromYaml $config }}{{ end -}}
  {{- if kindIs "map" $config.sharing }}{{ $_ := set $sharings $name $config.sharing }}{{ end -}}
{{- end -}}
{{ toJson $sharings }}
{{- end }}

{{/* The names of the configs that share a GPU through MPS. */}}
{{- define "node-device-api.mpsConfigs" -}}
{{- $names := list -}}
{{- range $name, $sharing := include "node-device-api.sharings" . | fromJson -}}
  {{- if $sharing.mps }}{{ $names = append $names $name }}{{ end -}}
{{- end -}}
{{ join ", " $names }}
{{- end }}

{{/* "true" if every config that time-slices sets failRequestsGreaterThanOne. A claim is checked before it has a node. */}}
{{- define "node-device-api.allowsOneShare" -}}
{{- $answers := list -}}
{{- range include "node-device-api.sharings" . | fromJson -}}
  {{- if kindIs "map" .timeSlicing }}{{ $answers = append $answers (toString .timeSlicing.failRequestsGreaterThanOne) }}{{ end -}}
{{- end -}}
{{- if eq (uniq $answers | join ",") "true" }}true{{ end -}}
{{- end }}

{{/* All that may choose a strategy, to be searched for its name. A ConfigMap of the user's own cannot be read. */}}
{{- define "node-device-api.strategies" -}}
{{ .Values.deviceListStrategy }} {{ .Values.config.map | default dict | values | toJson }} {{ .Values.extraArgs }} {{ .Values.extraEnv }}
{{- end }}

{{/* "true" if the server's container is privileged. */}}
{{- define "node-device-api.isPrivileged" -}}
{{- with .Values -}}
{{- if .securityContext -}}
  {{- if .securityContext.privileged }}true{{ end -}}
{{- else if or .privileged .compatWithCPUManager -}}
  true
{{- else if and (or .dra.enabled (eq (include "node-device-api.repairMode" $) "on")) (not .fake.enabled) -}}
  true
{{- end -}}
{{- end -}}
{{- end }}

{{/*
The host folder in which the server looks for the driver's root, or nothing. It is never that root itself, whose mount
would go stale when a driver container restarts. With CDI it is the host's /, where the hook program is looked for.
*/}}
{{- define "node-device-api.hostFolder" -}}
{{- with .Values -}}
{{- $named := regexMatch "(?i)(gds|gdrcopy|mofed)[-_]?enabled|auxiliary" (include "node-device-api.strategies" $) -}}
{{- $mayUseCdi := or .dra.enabled (regexMatch "(?i)cdi-(cri|annotations)" (include "node-device-api.strategies" $)) (and .config.name (not .deviceListStrategy)) -}}
{{- $needed := or $named .config.name .gdsEnabled .gdrcopyEnabled .mofedEnabled .auxiliaryResources -}}
{{- if .fake.enabled -}}
{{- else if or $mayUseCdi (include "node-device-api.isPrivileged" $) }}/
{{- else if .nvidiaDriverRoot }}{{ .nvidiaDriverRoot | clean | dir }}
{{- else if $needed }}/
{{- end -}}
{{- end -}}
{{- end }}

{{/* "true" if the server may have to read MIG devices, which the runtime allows only with SYS_ADMIN. */}}
{{- define "node-device-api.usesMig" -}}
{{- with .Values -}}
{{- $inConfig := or .config.name (regexMatch "(?i)mig[-_]?strategy.{1,12}(single|mixed)" (include "node-device-api.strategies" $)) -}}
{{- if and (not .fake.enabled) (ternary (ne (toString .migStrategy) "none") $inConfig (not (empty .migStrategy))) }}true{{ end -}}
{{- end -}}
{{- end }}

{{/*
"true", "false", or nothing to leave it to the config file. Device specs name nodes under the driver's root, which may
hold libraries alone. The server sees that in a root that is mounted for it, but only nvidiaDriverRoot is.
*/}}
{{- define "node-device-api.passDeviceSpecs" -}}
{{- with .Values -}}
{{- $isMovedElsewhere := regexMatch `(?i)(nvidia[-_]?|--)driver[-_]?root[^/]{1,20}/\w` (include "node-device-api.strategies" $) -}}
{{- if kindIs "bool" .compatWithCPUManager }}{{ .compatWithCPUManager }}
{{- else if or .nvidiaDriverRoot .nvidiaDevRoot (not $isMovedElsewhere) }}true
{{- end -}}
{{- end -}}
{{- end }}

{{- define "node-device-api.affinity" -}}
{{- if hasKey .Values "affinity" -}}
affinity: {{ toJson .Values.affinity }}
{{- else if not .Values.fake.enabled -}}
affinity:
  {{- include "node-device-api.defaultAffinity" . | nindent 2 }}
{{- end -}}
{{- end }}

{{/*
For when the value is not given. It takes GPU nodes, unless something else chooses the nodes, and leaves one while the
GPU Operator has paused its GPU clients there. A DRA driver stays, since the GPU pods cannot end without it, and closes
NVIDIA's driver instead.
*/}}
{{- define "node-device-api.defaultAffinity" -}}
{{- $gpuLabels := list
  "nvidia.com/gpu.present"
  "feature.node.kubernetes.io/pci-10de.present"
  "feature.node.kubernetes.io/pci-0300_10de.present"
  "feature.node.kubernetes.io/pci-0302_10de.present"
-}}
{{- $mayStay := ternary (list `operator: NotIn, values: ["false"]`) (list `operator: DoesNotExist` `operator: In, values: ["true"]`) (not (empty .Values.dra.enabled)) -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      {{- range $isNotPaused := $mayStay }}
      {{- if $.Values.kind }}
      {{- /* Under a GPUCluster. The operator leaves this value alone, apart from adding to it during an upgrade. */}}
      - matchExpressions:
          - {key: nvidia.com/gpu.deploy.dra-driver, operator: In, values: [node-device-api, node-device-api_paused-for-driver-upgrade]}
      {{- else if or $.Values.nodeSelector $.Values.needsClientLabel }}
      - matchExpressions:
          - {key: nvidia.com/gpu.deploy.client, {{ $isNotPaused }}}
          {{- if $.Values.needsClientLabel }}
          - {key: nvidia.com/gpu.deploy.client, operator: Exists}
          {{- end }}
      {{- else }}
      {{- range $gpuLabels }}
      - matchExpressions:
          - {key: nvidia.com/gpu.deploy.client, {{ $isNotPaused }}}
          - {key: {{ . }}, operator: In, values: ["true"]}
      {{- end }}
      {{- end }}
      {{- end }}
{{- end }}

{{/* "true" if the host's log is read. Pretend GPUs have a pretend one. */}}
{{- define "node-device-api.readsKernelLog" -}}
{{- if not (or (eq (toString .Values.kernelLog) "false") .Values.fake.enabled) }}true{{ end -}}
{{- end }}

{{- define "node-device-api.confined" -}}
runAsUser: 0
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "node-device-api.securityContext" -}}
{{- if .Values.securityContext -}}
{{ toYaml .Values.securityContext }}
{{- else if include "node-device-api.isPrivileged" . -}}
{{- /* No capability gets a mounted device past the container's device cgroup. */ -}}
runAsUser: 0
readOnlyRootFilesystem: true
privileged: true
{{- else -}}
{{- $context := include "node-device-api.confined" . | fromYaml -}}
{{- $added := list -}}
{{- if or (include "node-device-api.usesMig" .) (and (not .Values.fake.enabled) (contains "volume-mounts" (include "node-device-api.strategies" .))) -}}
  {{- /* Kubernetes refuses SYS_ADMIN together with that setting. */ -}}
  {{- $_ := unset $context "allowPrivilegeEscalation" -}}
  {{- $added = append $added "SYS_ADMIN" -}}
{{- end -}}
{{- if include "node-device-api.readsKernelLog" . }}{{ $added = append $added "SYSLOG" }}{{ end -}}
{{- if $added }}{{ $_ := set $context.capabilities "add" $added }}{{ end -}}
{{ toYaml $context }}
{{- end -}}
{{- end }}

{{/*
Takes a list of a container's given resources, and its default CPU and memory requests. These are not in values.yaml,
where Helm would merge them with a user's limits: a limit alone is also the request, and may be below our default.
*/}}
{{- define "node-device-api.resources" -}}
{{- $resources := deepCopy (index . 0 | default dict) -}}
{{- $requests := $resources.requests | default dict -}}
{{- range $name, $default := dict "cpu" (index . 1) "memory" (index . 2) -}}
  {{- if not (or (hasKey $requests $name) (hasKey ($resources.limits | default dict) $name)) -}}
    {{- $_ := set $resources "requests" (set $requests $name $default) -}}
  {{- end -}}
{{- end -}}
{{ toJson $resources }}
{{- end }}

{{/* Ours is added to any that are given, since only these pods can end the agent's taint. */}}
{{- define "node-device-api.tolerations" -}}
{{- $ours := dict "key" "device.nvidia.com/unhealthy" "operator" "Exists" "effect" "NoSchedule" -}}
{{ append (.Values.tolerations | default list) $ours | uniq | toJson }}
{{- end }}

{{/* Takes a list of the root and the container that kubectl exec and kubectl logs choose, unless podAnnotations names one. */}}
{{- define "node-device-api.podAnnotations" -}}
{{ merge (dict) ((first .).Values.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" (last .)) | toJson }}
{{- end }}

{{- define "node-device-api.nodeName" -}}
- {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
{{- end }}

{{- define "node-device-api.serverEnv" -}}
{{- $v := .Values -}}
{{- $env := dict
  "NVIDIA_DEVICE_API_TARGET" "unix:///var/run/nvidia-device-api/device-api.sock"
  "DEVICE_API_DATASTORE_ENDPOINT" "sqlite:///var/lib/nvidia-device-api/state.db"
  "DEVICE_API_POD_RESOURCES_SOCKET" "/var/lib/kubelet/pod-resources/kubelet.sock"
  "DEVICE_API_AUXILIARY_RESOURCES" (join "," $v.auxiliaryResources)
  "DEVICE_API_EXCLUDE_GPUS" (join "," $v.excludeGpus)
  "DEVICE_API_PER_GPU_RESOURCES" $v.perGpuResources
  "DEVICE_API_READINESS_GATES" (join "," $v.readinessGates)
  "DEVICE_API_BURN_IN_GATE" (ternary "true" "" (not (empty $v.burnIn.enabled)))
  "DEVICE_API_KERNEL_LOG" (ternary "false" "" (eq (toString $v.kernelLog) "false"))
  "DEVICE_API_LOG_LEVEL" $v.logLevel
  "DEVICE_API_LOG_FORMAT" $v.logFormat
  "MIG_STRATEGY" $v.migStrategy
  "DEVICE_LIST_STRATEGY" (join "," $v.deviceListStrategy)
  "DEVICE_ID_STRATEGY" $v.deviceIDStrategy
  "DEVICE_DISCOVERY_STRATEGY" $v.deviceDiscoveryStrategy
  "FAIL_ON_INIT_ERROR" $v.failOnInitError
  "GDRCOPY_ENABLED" $v.gdrcopyEnabled
  "GDS_ENABLED" $v.gdsEnabled
  "MOFED_ENABLED" $v.mofedEnabled
  "NVIDIA_DRIVER_ROOT" $v.nvidiaDriverRoot
  "NVIDIA_DEV_ROOT" $v.nvidiaDevRoot
  "NVIDIA_CDI_HOOK_PATH" $v.cdi.nvidiaHookPath
  "CDI_FEATURE_FLAGS" $v.cdi.featureFlags
  "PASS_DEVICE_SPECS" (include "node-device-api.passDeviceSpecs" .)
-}}
{{- if $v.dra.enabled }}{{ $env = merge $env (dict "DEVICE_API_DRA" true "DEVICE_API_DRA_TAINTS" (ternary true "" (not (empty $v.dra.taints)))) }}{{ end }}
{{- if $v.readOnlySocket }}
  {{- $_ := set $env "DEVICE_API_READ_ONLY_BIND_ADDRESS" "unix:///var/run/nvidia-device-api-read-only/device-api.sock" }}
{{- end }}
{{- if $v.shareApiWithPods }}
  {{- $_ := set $env "DEVICE_API_SHARE_API_WITH_PODS" true }}
  {{- $_ := set $env "DEVICE_API_SOCKET_HOST_FOLDER" $v.hostPaths.socket }}
{{- end }}
{{- if $v.kindDescriptors.configMap }}{{ $_ := set $env "DEVICE_API_KIND_DESCRIPTORS" "/kinds" }}{{ end }}
{{- if $v.socketGroup }}{{ $_ := set $env "DEVICE_API_SOCKET_GROUP" (int64 $v.socketGroup) }}{{ end }}
{{- if $v.metrics.enabled }}{{ $_ := set $env "DEVICE_API_METRICS_BIND_ADDRESS" (printf ":%d" (int $v.metrics.port)) }}{{ end }}
{{- if $v.metrics.dcgm }}{{ $_ := set $env "DEVICE_API_DCGM_METRICS" true }}{{ end }}
{{- $isMonitored := ternary (or $v.metrics.dcgm $v.metrics.podMonitor.enabled) $v.metrics.holderNames (kindIs "invalid" $v.metrics.holderNames) }}
{{- if $isMonitored }}{{ $_ := set $env "DEVICE_API_METRICS_HOLDER_NAMES" true }}{{ end }}
{{- if include "node-device-api.configMap" . }}{{ $env = merge $env (dict "CONFIG_FILE" "/config/config.yaml" "MPS_ROOT" $v.mps.root) }}{{ end }}
{{- if include "node-device-api.hostFolder" . }}{{ $_ := set $env "DEVICE_API_HOST_ROOT" "/host" }}{{ end }}
{{- if include "node-device-api.usesMig" . }}{{ $_ := set $env "NVIDIA_MIG_MONITOR_DEVICES" "all" }}{{ end }}
{{- if $v.fake.enabled }}
  {{- $_ := set $env "DEVICE_API_FAKE_GPUS" (int $v.fake.gpus) }}
  {{- $_ := set $env "DEVICE_API_FAKE_PROFILE" $v.fake.profile }}
  {{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- else if include "node-device-api.isPrivileged" . }}
  {{- /* NVIDIA's runtime refuses a container that asks for every GPU while one of them needs a reset. */}}
  {{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- else }}
  {{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "all" }}
  {{- $_ := set $env "NVIDIA_DRIVER_CAPABILITIES" "compute,utility" }}
{{- end }}
{{- range $v.extraEnv }}{{ $_ := unset $env .name }}{{ end -}}
{{ include "node-device-api.nodeName" . }}
{{- range $name, $value := $env }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
- {name: {{ $name }}, value: {{ toString $value | toJson }}}
{{- end }}
{{- end }}
{{- range $v.extraEnv }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "node-device-api.configMounts" -}}
- {name: config, mountPath: /config}
- {name: available-configs, mountPath: /available-configs}
{{- end }}

{{- define "node-device-api.configEnv" -}}
- {name: CONFIG_FILE_SRCDIR, value: /available-configs}
- {name: CONFIG_FILE_DST, value: /config/config.yaml}
- {name: DEFAULT_CONFIG, value: {{ .Values.config.default | default "" | toJson }}}
- {name: FALLBACK_STRATEGIES, value: {{ join "," .Values.config.fallbackStrategies | toJson }}}
{{- end }}

{{/* "true" if the pod has the agent, which repair, burn-in and the labels need too. */}}
{{- define "node-device-api.hasAgent" -}}
{{- if or .Values.agent.enabled .Values.repair.enabled .Values.burnIn.enabled .Values.labels.enabled }}true{{ end -}}
{{- end }}

{{/*
Takes a list of the root and the name of a file in fleet/, and returns its objects with ${NAME} and ${NAMESPACE} filled
in. The values go in after the parsing, where a name of digits cannot be taken for a number.
*/}}
{{- define "node-device-api.fleetFile" -}}
{{- $root := first . -}}
{{- $name := include "node-device-api.fullname" $root -}}
{{- $namespace := include "node-device-api.namespace" $root -}}
{{- range $root.Files.Get (printf "fleet/%s.yaml" (last .)) | splitList "\n---\n" }}
---
{{ fromYaml . | toJson | replace "${NAMESPACE}" $namespace | replace "${NAME}" $name | fromJson | toYaml }}
{{- end }}
{{- end }}

{{/* With an agent, the token is mounted only where it is needed. */}}
{{- define "node-device-api.tokenMount" -}}
- {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}

{{- define "node-device-api.tokenVolume" -}}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}

{{/* Its last key is env, so that a caller can add variables. */}}
{{- define "node-device-api.configManager" -}}
{{ include "node-device-api.image" . }}
command: [config-manager]
{{- $own := (.Values.configManager | default dict).resources }}
resources: {{ include "node-device-api.resources" (list (ternary $own .Values.resources (kindIs "map" $own)) "10m" "96Mi") }}
volumeMounts:
  {{- include "node-device-api.configMounts" . | nindent 2 }}
  {{- if include "node-device-api.hasAgent" . }}{{ include "node-device-api.tokenMount" . | nindent 2 }}{{ end }}
env:
  {{- include "node-device-api.nodeName" . | nindent 2 }}
  {{- include "node-device-api.configEnv" . | nindent 2 }}
  {{- include "node-device-api.noGpus" . | nindent 2 }}
{{- end }}

{{- define "node-device-api.configManagerInit" -}}
- name: config-manager-init
  {{- include "node-device-api.configManager" . | nindent 2 }}
    - {name: ONESHOT, value: "true"}
    - {name: SEND_SIGNAL, value: "false"}
  securityContext:
    {{- include "node-device-api.confined" . | nindent 4 }}
{{- end }}

{{/* The image asks NVIDIA's runtime for every GPU, as the operator's pods expect of it. */}}
{{- define "node-device-api.noGpus" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}
