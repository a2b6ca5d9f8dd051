{{- include "node-device-api.adoptValues" . }}
{{- with .Values.config.map }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "node-device-api.metadata" (dict "root" $) | nindent 2 }}
data:
  {{- range $name, $file := . }}
  {{ toJson $name }}: {{ ternary $file (toYaml $file) (kindIs "string" $file) | toJson }}
  {{- end }}
{{- end }}
