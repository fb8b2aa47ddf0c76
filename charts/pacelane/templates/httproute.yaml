{{- $name := include "pacelane.fullname" . -}}
{{- with .Values.httpRoute -}}
{{- if .enabled -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "pacelane.metadata" (list $ "gateway" $name) | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        {{- range include "pacelane.exposedPaths" .paths | fromYamlArray }}
        - path: {type: {{ .exact | ternary "Exact" "PathPrefix" }}, value: {{ quote .path }}}
        {{- end }}
      timeouts: {request: {{ int .timeoutSeconds }}s}
      backendRefs:
        - {name: {{ $name }}, port: {{ $.Values.service.port }}}
{{- end }}
{{- end }}
