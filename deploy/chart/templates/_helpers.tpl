{{- define "api.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "api.fullname" -}}
{{- $name := include "api.name" . -}}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{ .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "api.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "api.selector" -}}
app.kubernetes.io/name: {{ include "api.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a dict of root and, optionally, labels and isClusterWide. */}}
{{- define "api.metadata" -}}
name: {{ include "api.fullname" .root | quote }}
{{- if not .isClusterWide }}
namespace: {{ include "api.namespace" .root | quote }}
{{- end }}
labels: {{ merge (include "api.selector" .root | fromYaml) (.labels | default dict) | toJson }}
{{- end }}

{{- define "api.image" -}}
{{- if hasSuffix "/k8s-device-plugin" .Values.image.repository -}}
{{- fail "image.repository is NVIDIA's plugin; set it to your build of deploy/Dockerfile" -}}
{{- end -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s%s%s" .Values.image.repository (ternary "@" ":" (hasPrefix "sha256:" $tag)) $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The name of the ConfigMap of config files, or nothing. */}}
{{- define "api.configMap" -}}
{{- $config := .Values.config -}}
{{- if and $config.name $config.map -}}
{{- fail "config.name and config.map are both set; keep one" -}}
{{- else if and $config.map $config.default (not (hasKey $config.map $config.default)) -}}
{{- fail (printf "config.default: %q is not a key of config.map" $config.default) -}}
{{- else if $config.map -}}
{{ include "api.fullname" . }}
{{- else if $config.name -}}
{{ $config.name }}
{{- else if $config.default -}}
{{- fail "config.default is set, but neither config.name nor config.map is" -}}
{{- end -}}
{{- end }}

{{/* All that may choose a strategy, to be searched for its name. A ConfigMap of the user's own cannot be read. */}}
{{- define "api.strategies" -}}
{{ .Values.deviceListStrategy }} {{ .Values.config.map | values | toJson }} {{ .Values.extraArgs }} {{ .Values.extraEnv }}
{{- end }}

{{/* The host folder to mount as the driver's root, or nothing. */}}
{{- define "api.driverRoot" -}}
{{- with .Values -}}
{{- $named := regexMatch "(?i)cdi-(cri|annotations)|(gds|gdrcopy|mofed)[-_]?enabled|auxiliary" (include "api.strategies" $) -}}
{{- $needed := or $named .config.name .gdsEnabled .gdrcopyEnabled .mofedEnabled .auxiliaryResources -}}
{{- if and (not .fake.enabled) (or .nvidiaDriverRoot $needed) }}{{ .nvidiaDriverRoot | default "/" }}{{ end -}}
{{- end -}}
{{- end }}

{{/* "true" if the server may have to read MIG devices, which the runtime allows only with SYS_ADMIN. */}}
{{- define "api.usesMig" -}}
{{- with .Values -}}
{{- $inConfig := or .config.name (regexMatch "(?i)mig[-_]?strategy.{1,12}(single|mixed)" (include "api.strategies" $)) -}}
{{- if and (not .fake.enabled) (ternary (ne (toString .migStrategy) "none") $inConfig (not (empty .migStrategy))) }}true{{ end -}}
{{- end -}}
{{- end }}

{{- define "api.confined" -}}
runAsUser: 0
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "api.securityContext" -}}
{{- if .Values.securityContext -}}
{{ toYaml .Values.securityContext }}
{{- else if .Values.compatWithCPUManager -}}
runAsUser: 0
readOnlyRootFilesystem: true
privileged: true
{{- else if or (include "api.usesMig" .) (and (not .Values.fake.enabled) (contains "volume-mounts" (include "api.strategies" .))) -}}
runAsUser: 0
readOnlyRootFilesystem: true
capabilities: {drop: [ALL], add: [SYS_ADMIN]}
{{- else -}}
{{ include "api.confined" . }}
{{- end -}}
{{- end }}

{{- define "api.nodeName" -}}
- {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
{{- end }}

{{- define "api.serverEnv" -}}
{{- $v := .Values -}}
{{- $env := dict
  "NVIDIA_DEVICE_API_TARGET" "unix:///var/run/nvidia-device-api/device-api.sock"
  "DEVICE_API_DATASTORE_ENDPOINT" "sqlite:///var/lib/nvidia-device-api/state.db"
  "DEVICE_API_POD_RESOURCES_SOCKET" "/var/lib/kubelet/pod-resources/kubelet.sock"
  "DEVICE_API_AUXILIARY_RESOURCES" (join "," $v.auxiliaryResources)
  "DEVICE_API_READINESS_GATES" (join "," $v.readinessGates)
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
  "PASS_DEVICE_SPECS" (ne (toString $v.compatWithCPUManager) "false")
-}}
{{- if $v.readOnlySocket }}
  {{- $_ := set $env "DEVICE_API_READ_ONLY_BIND_ADDRESS" "unix:///var/run/nvidia-device-api-read-only/device-api.sock" }}
{{- end }}
{{- if $v.socketGroup }}{{ $_ := set $env "DEVICE_API_SOCKET_GROUP" (int64 $v.socketGroup) }}{{ end }}
{{- if $v.metrics.enabled }}{{ $_ := set $env "DEVICE_API_METRICS_BIND_ADDRESS" (printf ":%d" (int $v.metrics.port)) }}{{ end }}
{{- if include "api.configMap" . }}{{ $env = merge $env (dict "CONFIG_FILE" "/config/config.yaml" "MPS_ROOT" $v.mps.root) }}{{ end }}
{{- if include "api.usesMig" . }}{{ $_ := set $env "NVIDIA_MIG_MONITOR_DEVICES" "all" }}{{ end }}
{{- if $v.fake.enabled }}
  {{- $_ := set $env "DEVICE_API_FAKE_GPUS" (int $v.fake.gpus) }}
  {{- $_ := set $env "DEVICE_API_FAKE_PROFILE" $v.fake.profile }}
{{- else }}
  {{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "all" }}
  {{- $_ := set $env "NVIDIA_DRIVER_CAPABILITIES" "compute,utility" }}
{{- end }}
{{- range $v.extraEnv }}{{ $_ := unset $env .name }}{{ end -}}
{{ include "api.nodeName" . }}
{{- range $name, $value := $env }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
- {name: {{ $name }}, value: {{ toString $value | toJson }}}
{{- end }}
{{- end }}
{{- range $v.extraEnv }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "api.configMounts" -}}
- {name: config, mountPath: /config}
- {name: available-configs, mountPath: /available-configs}
{{- end }}

{{/* Its last key is env, so that a caller can add variables. */}}
{{- define "api.configManager" -}}
{{ include "api.image" . }}
command: [config-manager]
resources: {{ toJson .Values.resources }}
volumeMounts:
  {{- include "api.configMounts" . | nindent 2 }}
env:
  {{- include "api.nodeName" . | nindent 2 }}
  - {name: CONFIG_FILE_SRCDIR, value: /available-configs}
  - {name: CONFIG_FILE_DST, value: /config/config.yaml}
  - {name: DEFAULT_CONFIG, value: {{ toJson .Values.config.default }}}
  - {name: FALLBACK_STRATEGIES, value: {{ join "," .Values.config.fallbackStrategies | toJson }}}
{{- end }}
