{{- $agent := .Values.agent -}}
{{- if $agent.enabled -}}
{{- /* The gateway needs each node's agent by an address of its own: a Service for each, or else the node's port. */ -}}
{{- range $host, $node := $agent.nodes | default (dict "" "") }}
{{- $name := include "pacelane.nameOf" (list $ (print "agent-" $host | trimSuffix "-")) }}
{{- $own := dict "pacelane/host" ($host | default "any") }}
{{- $selector := merge (include "pacelane.selector" (list $ "agent") | fromYaml) $own }}
{{- $placement := pick $agent "tolerations" }}
{{- if $node }}
{{- $field := dict "key" "metadata.name" "operator" "In" "values" (list $node) }}
{{- $terms := dict "nodeSelectorTerms" (list (dict "matchFields" (list $field))) }}
{{- $_ := set $placement "affinity" (dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms)) }}
{{- else }}
{{- $_ := set $placement "nodeSelector" ($agent.nodeSelector | default (dict "nvidia.com/gpu.present" "true")) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "pacelane.metadata" (list $ "agent" $name) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pacelane.podLabels" (list $ "agent" $own) | nindent 8 }}
      annotations: {{- include "pacelane.checksumOf" (list $ "PACELANE_AGENT_TOKEN") | nindent 8 }}
    spec:
      {{- include "pacelane.pod" (list $ $placement) | nindent 6 }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: agent
          {{- include "pacelane.image" (list $ $.Values.image) | nindent 10 }}
          args: [agent]
          env:
            - {name: PACELANE_AGENT_HOST, value: "0.0.0.0"}
            - {name: PACELANE_AGENT_PORT, value: "8401"}
            {{- include "pacelane.secretVariable" (list $ "PACELANE_AGENT_TOKEN" $agent.tokenSecret) | nindent 12 }}
            {{- /* Every GPU, through NVML alone. Requesting nvidia.com/gpu would take a card from the engines. */}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - name: http
              containerPort: 8401
              {{- if not $node }}
              hostPort: {{ $agent.hostPort }}
              {{- end }}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 3
          {{- /* /healthz fails while NVML hangs, and a restart then would erase the Xid errors that the agent has seen. */}}
          livenessProbe:
            tcpSocket: {port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $agent.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- if $node }}
---
apiVersion: v1
kind: Service
metadata: {{- include "pacelane.metadata" (list $ "agent" $name) | nindent 2 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: http, port: 8401, targetPort: http}
{{- end }}
{{- end }}
{{- end }}
