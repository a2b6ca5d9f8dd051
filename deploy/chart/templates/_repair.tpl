{{/* "on", "dry-run", or nothing if repair is off. */}}
{{- define "node-device-api.repairMode" -}}
{{- with .Values.repair }}{{ if .enabled }}{{ ternary "dry-run" "on" (not (empty .dryRun)) }}{{ end }}{{ end -}}
{{- end }}

{{- define "node-device-api.agentPort" -}}
{{- $port := .Values.repair.metricsPort | int -}}
{{- if eq $port (int .Values.metrics.port) }}{{ fail "repair.metricsPort must differ from metrics.port" }}{{ end -}}
{{ $port }}
{{- end }}

{{/* "true" if a driver's nvidia-smi resets. Pretend GPUs have none, unless its root is named. */}}
{{- define "node-device-api.repairUsesDriver" -}}
{{- if or .Values.nvidiaDriverRoot (not .Values.fake.enabled) }}true{{ end -}}
{{- end }}

{{/* "true" if the agent runs commands on the GPUs, and so is privileged. */}}
{{- define "node-device-api.agentRunsCommands" -}}
{{- if or (eq (include "node-device-api.repairMode" .) "on") .Values.burnIn.enabled }}true{{ end -}}
{{- end }}

{{/* The arguments by which those commands find the driver, as JSON. */}}
{{- define "node-device-api.driverArgs" -}}
{{- $args := list -}}
{{- if include "node-device-api.repairUsesDriver" . }}{{ $args = append $args "--host-root=/host" }}{{ end -}}
{{- with .Values.nvidiaDriverRoot }}{{ $args = append $args (printf "--driver-root=%s" .) }}{{ end -}}
{{ toJson $args }}
{{- end }}

{{/* Takes a dict of values, and returns each that is set as a flag of that name, as JSON. */}}
{{- define "node-device-api.asFlags" -}}
{{- $args := list -}}
{{- range $name, $value := . -}}
  {{- /* The kubelet would expand $(NAME), and make one $ of two. */ -}}
  {{- if $value }}{{ $args = append $args (printf "--%s=%s" (kebabcase $name) (toString $value | replace "$" "$$")) }}{{ end -}}
{{- end -}}
{{ toJson $args }}
{{- end }}

{{/* The agent's arguments for burn-in, as JSON. Some are repair's too. */}}
{{- define "node-device-api.burnInArgs" -}}
{{- $v := .Values -}}
{{- if not (or $v.repair.burnInCommand (include "node-device-api.repairUsesDriver" .)) -}}
  {{- fail "pretend GPUs cannot run the built-in burn-in; set repair.burnInCommand too" -}}
{{- end -}}
{{- $values := dict "burnInCommand" $v.repair.burnInCommand "burnInTimeout" $v.repair.burnInTimeout "maxConcurrentBurnIns" $v.burnIn.maxConcurrent "maxAlikeFailures" $v.burnIn.maxAlikeFailures -}}
{{- if not (kindIs "invalid" $v.burnIn.every) }}{{ $_ := set $values "burnInEvery" (toString $v.burnIn.every) }}{{ end -}}
{{ concat (include "node-device-api.driverArgs" . | fromJsonArray) (list "--burn-in") (include "node-device-api.asFlags" $values | fromJsonArray) | toJson }}
{{- end }}

{{/* The agent's arguments for repair, as JSON. */}}
{{- define "node-device-api.repairArgs" -}}
{{- $repair := deepCopy .Values.repair -}}
{{- $args := list "--repair" -}}
{{- if $repair.dryRun }}{{ $args = list "--repair-dry-run" }}{{ end -}}
{{- if not $repair.dryRun -}}
  {{- $args = concat $args (list "--host-proc=/host-proc" (printf "--reboot-sentinel=/reboot/%s" (base $repair.rebootSentinel))) -}}
  {{- $args = concat $args (include "node-device-api.driverArgs" . | fromJsonArray) -}}
{{- end -}}
{{- if not (or $repair.resetCommand (include "node-device-api.repairUsesDriver" .)) -}}
  {{- $_ := set $repair "resetCommand" `device-fake-server inject --bind-address=unix:///var/run/nvidia-device-api/device-api.sock reset "$GPU_UUID"` -}}
{{- end -}}
{{- $values := omit $repair "enabled" "dryRun" "rebootSentinel" "metricsPort" -}}
{{ concat $args (include "node-device-api.asFlags" $values | fromJsonArray) | toJson }}
{{- end }}

{{- define "node-device-api.commandMounts" -}}
- {name: repair-jobs, mountPath: /tmp}
{{- if eq (include "node-device-api.repairMode" .) "on" }}
- {name: host-proc, mountPath: /host-proc, readOnly: true}
- {name: reboot, mountPath: /reboot}
{{- end }}
{{- if include "node-device-api.repairUsesDriver" . }}
- {name: repair-host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
- {name: repair-root, mountPath: /driver-root}
- {name: host-sys, mountPath: /sys}
{{- end }}
{{- end }}

{{/* The jobs' files are on the host, so that the next pod learns how a reset went. */}}
{{- define "node-device-api.commandVolumes" -}}
- {name: repair-jobs, hostPath: {path: /var/run/nvidia-device-api-repair, type: DirectoryOrCreate}}
{{- if eq (include "node-device-api.repairMode" .) "on" }}
- {name: host-proc, hostPath: {path: /proc, type: Directory}}
- {name: reboot, hostPath: {path: {{ .Values.repair.rebootSentinel | dir | toJson }}, type: DirectoryOrCreate}}
{{- end }}
{{- if include "node-device-api.repairUsesDriver" . }}
- {name: repair-host, hostPath: {path: /, type: Directory}}
{{- /* Each command mounts the driver's current root on this empty folder. */}}
- {name: repair-root, emptyDir: {}}
- {name: host-sys, hostPath: {path: /sys, type: Directory}}
{{- end }}
{{- end }}
