{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled -}}
{{- /* The ports of the chart's other pods, which only the gateway may reach. */ -}}
{{- $helpers := dict -}}
{{- if include "pacelane.bundlesRedis" . }}{{ $_ := set $helpers "redis" 6379 }}{{ end -}}
{{- if include "pacelane.bundlesPostgres" . }}{{ $_ := set $helpers "postgres" 5432 }}{{ end -}}
{{- /* Traffic to a host port may come from the node's address, so there the token is the only guard. */ -}}
{{- if and .Values.agent.enabled .Values.agent.nodes }}{{ $_ := set $helpers "agent" 8401 }}{{ end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pacelane.metadata" (list . "gateway" (include "pacelane.fullname" .)) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pacelane.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 8400, protocol: TCP}]
      from: {{- $policy.from | default (list (dict "podSelector" dict)) | toYaml | nindent 8 }}
  {{- with $policy.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $component, $port := $helpers }}
    - ports: [{port: {{ $port }}, protocol: TCP}]
      to:
        - podSelector:
            matchLabels: {{- include "pacelane.selector" (list $ $component) | nindent 14 }}
    {{- end }}
  {{- end }}
{{- range $component, $port := $helpers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pacelane.metadata" (list $ $component (include "pacelane.nameOf" (list $ $component))) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pacelane.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ $port }}, protocol: TCP}]
      from:
        - podSelector:
            matchLabels: {{- include "pacelane.selector" (list $ "gateway") | nindent 14 }}
{{- end }}
{{- end }}
