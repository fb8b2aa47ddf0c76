{{- if and .Values.podDisruptionBudget.enabled (include "pacelane.severalReplicas" .) -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pacelane.metadata" (list . "gateway" (include "pacelane.fullname" .)) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pacelane.selector" (list . "gateway") | nindent 6 }}
{{- end }}
