{{- define "pacelane.env" -}}
- {name: PACELANE_CONFIG, value: "/etc/pacelane/{{ .Values.existingConfigMap | empty | ternary "routes.yaml" .Values.existingConfigMapKey }}"}
- {name: PACELANE_LISTEN_HOST, value: "0.0.0.0"}
- {name: PACELANE_LISTEN_PORT, value: "8400"}
- {name: PACELANE_STATE_DIR, value: /var/lib/pacelane}
- {name: PACELANE_LOG_LEVEL, value: {{ .Values.logLevel }}}
{{- if .Values.allowAnonymous }}
- {name: PACELANE_ALLOW_ANONYMOUS, value: "true"}
{{- end }}
{{- with include "pacelane.redisUrl" . }}
- {name: PACELANE_REDIS, value: {{ quote . }}}
{{- with $.Values.redis.prefix }}
- {name: PACELANE_REDIS_PREFIX, value: {{ quote . }}}
{{- end }}
- {name: PACELANE_REDIS_OUTAGE, value: {{ $.Values.redis.outage }}}
- {name: PACELANE_EXPECTED_REPLICAS, value: "{{ max 1 (include "pacelane.mostReplicas" $) }}"}
{{- with include "pacelane.secretVariable" (list $ "PACELANE_REDIS_PASSWORD" $.Values.redis.passwordSecret) }}
{{ . }}
{{- end }}
{{- end }}
{{- with include "pacelane.databaseUrl" . }}
- {name: PACELANE_DATABASE, value: {{ quote . }}}
{{- with include "pacelane.secretVariable" (list $ "PACELANE_DATABASE_PASSWORD" ($.Values.database.passwordSecret | default dict)) }}
{{ . }}
{{- end }}
{{- end }}
{{- /* Or the gateway would keep them in its state folder, which goes with the pod. */}}
{{- if not (include "pacelane.keepsJobs" .) }}
- {name: PACELANE_DATABASE, value: none}
{{- end }}
{{- if .Values.agent.enabled }}
{{ include "pacelane.secretVariable" (list . "PACELANE_AGENT_TOKEN" .Values.agent.tokenSecret) }}
{{- end }}
{{- end -}}

{{- include "pacelane.validate" . -}}
{{- $name := include "pacelane.fullname" . -}}
{{- $selector := include "pacelane.selector" (list . "gateway") | fromYaml -}}
{{- $secrets := include "pacelane.secrets" . | fromJson -}}
{{- /* `helm upgrade --reuse-values` from a chart that had no such value leaves it out. */ -}}
{{- $persistence := .Values.persistence | default dict -}}
{{- $persists := include "pacelane.persists" . -}}
{{- $authorities := include "pacelane.authorities" . | fromJson -}}
apiVersion: apps/v1
kind: {{ include "pacelane.workloadKind" . }}
metadata: {{- include "pacelane.metadata" (list . "gateway" $name) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  {{- if $persists }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  volumeClaimTemplates:
    {{- /* No label here names a version, since a StatefulSet's claims cannot be changed. */}}
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $persistence.size | default "3Gi" | quote }}}
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pacelane.podLabels" (list . "gateway" .Values.podLabels) | nindent 8 }}
      {{- /* routes.yaml has no checksum, since running pods reload it. */}}
      annotations: {{- merge (dict "checksum/secret" (toJson $secrets | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "pacelane.pod" (list . .Values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds | default (add (include "pacelane.drainSeconds" .) 20) | int }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ merge (dict "labelSelector" (.labelSelector | default (dict "matchLabels" $selector))) (omit . "labelSelector") | toYaml | nindent 10 | trim }}
        {{- end }}
      {{- end }}
      {{- with .Values.hostAliases }}
      hostAliases: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.initContainers }}
      initContainers: {{- include "pacelane.containers" (list $ .) | nindent 8 }}
      {{- end }}
      containers:
        - name: gateway
          {{- include "pacelane.image" (list . .Values.image) | nindent 10 }}
          args: [serve]
          env:
            {{- include "pacelane.env" . | nindent 12 }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- if or .Values.existingSecret .Values.extraEnvFrom $secrets }}
          envFrom:
            {{- with .Values.extraEnvFrom }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
            {{- with .Values.existingSecret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
            {{- if $secrets }}
            - secretRef: {name: {{ include "pacelane.nameOf" (list . "env") }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8400}
          {{- range $probe, $path := dict "startupProbe" "/healthz" "readinessProbe" "/readyz" "livenessProbe" "/healthz" }}
          {{ $probe }}: {{- merge (dict "httpGet" (dict "path" $path "port" "http")) (get $.Values $probe) | toYaml | nindent 12 }}
          {{- end }}
          {{- with .Values.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- /* The whole directory: a subPath mount would never be updated. */}}
            - {name: config, mountPath: /etc/pacelane, readOnly: true}
            - {name: state, mountPath: /var/lib/pacelane}
            {{- range $volume, $_ := $authorities }}
            - {name: {{ $volume }}, mountPath: /etc/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.extraContainers }}
        {{- include "pacelane.containers" (list $ .) | nindent 8 }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ .Values.existingConfigMap | default $name | quote }}}
        {{- if not $persists }}
        - name: state
          emptyDir: {}
        {{- end }}
        {{- range $volume, $_ := $authorities }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote .name }}
            items: [{key: {{ quote .key }}, path: {{ quote .key }}}]
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
