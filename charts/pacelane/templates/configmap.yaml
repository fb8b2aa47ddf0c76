{{- if not .Values.existingConfigMap -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "pacelane.metadata" (list . "gateway" (include "pacelane.fullname" .)) | nindent 2 }}
data:
  routes.yaml: |2
    {{- include "pacelane.routes" . | nindent 4 }}
{{- end }}
