{{- define "pacelane.nginxAnnotations" -}}
{{- $limits := (include "pacelane.routes" . | fromYaml).limits -}}
nginx.ingress.kubernetes.io/proxy-read-timeout: "{{ int .Values.ingress.timeoutSeconds }}"
nginx.ingress.kubernetes.io/proxy-send-timeout: "{{ int .Values.ingress.timeoutSeconds }}"
{{- /* At least a job's largest file, with its form. The gateway holds other requests to max_body_bytes itself. */}}
nginx.ingress.kubernetes.io/proxy-body-size: "{{ include "pacelane.bytes" (list $limits "max_body_bytes" 33554432) | max 210763776 }}"
nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
nginx.ingress.kubernetes.io/proxy-buffering: "off"
{{- end -}}

{{- $name := include "pacelane.fullname" . -}}
{{- with $ingress := .Values.ingress -}}
{{- if .enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "pacelane.metadata" (list $ "gateway" $name) | nindent 2 }}
  annotations: {{- mergeOverwrite (include "pacelane.nginxAnnotations" $ | fromYaml) .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range .hosts }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range include "pacelane.exposedPaths" $ingress.paths | fromYamlArray }}
          - path: {{ quote .path }}
            pathType: {{ .exact | ternary "Exact" "Prefix" }}
            backend:
              service: {name: {{ $name }}, port: {name: http}}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
