{{- if include "pacelane.bundlesRedis" . -}}
{{- $name := include "pacelane.nameOf" (list . "redis") -}}
{{- $bundled := .Values.redis.bundled -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pacelane.metadata" (list . "redis" $name) | nindent 2 }}
spec:
  replicas: 1
  {{- /* Two at once would be two ledgers behind one Service. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "pacelane.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pacelane.podLabels" (list . "redis" dict) | nindent 8 }}
      annotations: {{- include "pacelane.checksumOf" (list . "PACELANE_REDIS_PASSWORD") | nindent 8 }}
    spec:
      {{- include "pacelane.pod" (list . $bundled) | nindent 6 }}
      containers:
        - name: redis
          {{- include "pacelane.image" (list . $bundled.image) | nindent 10 }}
          command: [redis-server]
          args: [--port, "6379", --save, "", --appendonly, "no", --requirepass, $(PACELANE_REDIS_PASSWORD)]
          env: {{- include "pacelane.secretVariable" (list . "PACELANE_REDIS_PASSWORD" .Values.redis.passwordSecret) | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources: {{- toYaml $bundled.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "pacelane.metadata" (list . "redis" $name) | nindent 2 }}
spec:
  selector: {{- include "pacelane.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
