{{- include "node-device-api.adoptValues" . }}
{{- $metrics := .Values.metrics }}
{{- if and (or $metrics.podMonitor.enabled $metrics.alerts.enabled $metrics.dcgm) (not $metrics.enabled) }}
{{- fail "metrics.podMonitor, metrics.alerts and metrics.dcgm need metrics.enabled" }}
{{- end }}
{{- include "node-device-api.checkMonitoringKinds" . }}
{{- if $metrics.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "node-device-api.metadata" (dict "root" . "labels" $metrics.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "node-device-api.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ toJson $metrics.podMonitor.interval }}{{ if $metrics.podMonitor.honorLabels }}, honorLabels: true{{ end }}}
    {{- if include "node-device-api.repairMode" . }}
    - {port: repair-metrics, interval: {{ toJson $metrics.podMonitor.interval }}}
    {{- end }}
{{- end }}
{{- if $metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "node-device-api.metadata" (dict "root" . "labels" ($metrics.alerts.labels | default $metrics.podMonitor.labels)) | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if ($metrics.dashboard).enabled }}
{{- $metadata := include "node-device-api.metadata" (dict "root" . "labels" $metrics.dashboard.labels) | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ set $metadata "name" (printf "%s-dashboard" $metadata.name) | toJson }}
data:
  node-device-api.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
{{- if $metrics.networkPolicy.enabled }}
{{- if and $metrics.podMonitor.enabled (not $metrics.networkPolicy.from) }}
{{- fail "metrics.networkPolicy would keep Prometheus out; name it in metrics.networkPolicy.from" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "node-device-api.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "node-device-api.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with an empty list of peers would admit everyone. A pod's own node is always admitted. */}}
  {{- with $metrics.networkPolicy.from }}
  ingress:
    - from: {{ toJson . }}
      ports: [{port: metrics}, {port: repair-metrics}]
  {{- end }}
{{- end }}
