{{- include "node-device-api.adoptValues" . }}
{{- /*
GKE admits a pod of a critical priority class only in a namespace that has a quota for that class, as kube-system has.
This one counts no pod of another class, and is too large to limit any.
*/}}
{{- $class := .Values.priorityClassName | default "" }}
{{- if and .Values.criticalPodQuota (hasPrefix "system-" $class) (ne (include "node-device-api.namespace" .) "kube-system") }}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "node-device-api.metadata" (dict "root" .) | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [{{ quote $class }}]}]
{{- end }}
