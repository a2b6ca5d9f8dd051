{{/* Refuses an earlier chart's values. The schema lets them through, since its errors cannot name a remedy. */}}
{{- define "node-device-api.checkValues" -}}
{{- $notReuse := "give helm upgrade --reset-then-reuse-values in place of --reuse-values" -}}
{{- if not (kindIs "invalid" .Values.valuesFormat) -}}
  {{- fail (printf "valuesFormat is a value of an earlier chart; %s, or, if your values file is a copy of that chart's values.yaml, remove its lines 'valuesFormat' and 'kernelLog: false'" $notReuse) -}}
{{- end -}}
{{- $sections := list
  "agent" "burnIn" "cdi" "config" "controller" "devicePlugin" "dra" "fake" "hostPaths" "image" "kindDescriptors" "kubelet"
  "labels" "metrics" "metrics.alerts" "metrics.networkPolicy" "metrics.podMonitor" "mps" "repair"
-}}
{{- range $section := $sections -}}
  {{- $value := $.Values -}}
  {{- range splitList "." $section }}{{ $value = index $value . }}{{ end -}}
  {{- if kindIs "invalid" $value -}}
    {{- fail (printf "the value %s is missing; %s, or, if you have set it to null, leave it out" $section $notReuse) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/*
Refuses to install a kind of the Prometheus Operator on a cluster that lacks it. `helm template` must not fail, since
the kind may arrive before its output does. Helm's built-in list has no kinds, not even Namespace. A tool such as Argo CD
can add the cluster's with --api-versions, but `lookup` still finds nothing then. The lookup comes last, so that only an
install which would fail anyway needs the right to it.
*/}}
{{- define "node-device-api.checkMonitoringKinds" -}}
{{- $served := .Capabilities.APIVersions -}}
{{- $kinds := list -}}
{{- $settings := list -}}
{{- range $kind, $section := dict "PodMonitor" "podMonitor" "PrometheusRule" "alerts" -}}
  {{- if and (get $.Values.metrics $section).enabled (not ($served.Has (print "monitoring.coreos.com/v1/" $kind))) -}}
    {{- $kinds = append $kinds $kind -}}
    {{- $settings = append $settings (printf "metrics.%s.enabled=false" $section) -}}
  {{- end -}}
{{- end -}}
{{- if and $kinds ($served.Has "v1/Namespace") -}}
  {{- if lookup "v1" "Namespace" "" "kube-system" -}}
    {{- fail (printf "the cluster has no kind %s; install the Prometheus Operator first, or add --set %s" (join " or " $kinds) (join "," $settings)) -}}
  {{- end -}}
{{- end -}}
{{- end }}
