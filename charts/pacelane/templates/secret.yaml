{{- with include "pacelane.secrets" . | fromJson -}}
apiVersion: v1
kind: Secret
metadata: {{- include "pacelane.metadata" (list $ "gateway" (include "pacelane.nameOf" (list $ "env"))) | nindent 2 }}
type: Opaque
data:
  {{- range $name, $value := . }}
  {{ quote $name }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
