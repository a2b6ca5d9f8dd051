{{- include "node-device-api.adoptValues" . }}
{{- $v := .Values }}
{{- if and (include "node-device-api.hasAgent" .) $v.controller.enabled }}
{{- include "node-device-api.fleetFile" (list . "controller-rights") }}
{{- $deployment := include "node-device-api.fleetFile" (list . "controller") | fromYaml }}
{{- $_ := set $deployment.spec "replicas" (int $v.controller.replicas) }}
{{- $metadata := $deployment.spec.template.metadata }}
{{- $_ := merge $metadata.labels ($v.podLabels | default dict) }}
{{- with $v.podAnnotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
{{- $pod := $deployment.spec.template.spec }}
{{- $_ := mergeOverwrite $pod.nodeSelector ($v.controller.nodeSelector | default dict) }}
{{- /* Its own come first, since a taint's first matching toleration says how long the pod stays. */}}
{{- $tolerations := ternary $v.controller.tolerations $v.tolerations (kindIs "slice" $v.controller.tolerations) }}
{{- $_ := set $pod "tolerations" (concat $pod.tolerations ($tolerations | default list) | uniq) }}
{{- with $v.priorityClassName }}{{ $_ := set $pod "priorityClassName" . }}{{ end }}
{{- with $v.imagePullSecrets }}{{ $_ := set $pod "imagePullSecrets" . }}{{ end }}
{{- $container := first $pod.containers }}
{{- $_ := merge $container (include "node-device-api.image" . | fromYaml) }}
{{- $requests := $container.resources.requests }}
{{- $_ := set $container "resources" (include "node-device-api.resources" (list $v.controller.resources $requests.cpu $requests.memory) | fromJson) }}
{{- with $v.controller.requestsPerSecond }}
{{- $_ := set $container "args" (append $container.args (printf "--requests-per-second=%d" (int .))) }}
{{- end }}
---
{{ toYaml $deployment }}
{{- if $v.metrics.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (deepCopy $deployment.metadata) (dict "labels" ($v.metrics.podMonitor.labels | default dict)) | toJson }}
spec:
  selector: {{ toJson $deployment.spec.selector }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ toJson $v.metrics.podMonitor.interval }}}
{{- end }}
{{- end }}
