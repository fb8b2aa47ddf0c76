{{- $name := include "pacelane.fullname" . -}}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "pacelane.metadata" (list . "gateway" $name .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pacelane.selector" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with include "pacelane.scrapeKey" . }}
      authorization:
        type: Bearer
        credentials: {{- . | nindent 10 }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- /* A ServiceMonitor's job is named after the Service. */}}
{{- $release := printf `job="%s", namespace="%s"` $name .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "pacelane.metadata" (list . "gateway" $name .Values.prometheusRule.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job=~".*pacelane.*"` $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- with .Values.grafanaDashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pacelane.metadata" (list $ "gateway" (include "pacelane.nameOf" (list $ "dashboard")) .labels) | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  pacelane.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
