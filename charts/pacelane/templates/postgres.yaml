{{- if include "pacelane.bundlesPostgres" . -}}
{{- include "pacelane.validate" . -}}
{{- $name := include "pacelane.postgresName" . -}}
{{- $bundled := .Values.database.bundled -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "pacelane.metadata" (list . "postgres" $name) | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  {{- /* In order, a pod that never became ready would not be replaced by the upgrade that mends it. */}}
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $bundled.storageClass | default (.Values.persistence).storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $bundled.size }}}
  selector:
    matchLabels: {{- include "pacelane.selector" (list . "postgres") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pacelane.podLabels" (list . "postgres" dict) | nindent 8 }}
      annotations: {{- include "pacelane.checksumOf" (list . "PACELANE_DATABASE_PASSWORD") | nindent 8 }}
    spec:
      {{- include "pacelane.pod" (list . $bundled) | nindent 6 }}
      containers:
        - name: postgres
          {{- include "pacelane.image" (list . $bundled.image) | nindent 10 }}
          args:
            - postgres
            {{- /* An error's detail and statement can quote a file's key. */}}
            - --log_error_verbosity=terse
            - --log_min_error_statement=panic
            {{- /* So that a deleted file's key leaves the write-ahead log too, however little is written after it. */}}
            - --wal_recycle=off
            - --archive_timeout=5min
          env:
            - {name: POSTGRES_USER, value: pacelane}
            - {name: POSTGRES_INITDB_ARGS, value: --auth-host=scram-sha-256}
            {{- /* Not the volume's root, which is another user's and may hold lost+found. */}}
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            {{- $variable := include "pacelane.secretVariable" (list . "PACELANE_DATABASE_PASSWORD" .Values.database.passwordSecret) | fromYamlArray | first }}
            - {{ set $variable "name" "POSTGRES_PASSWORD" | toYaml | nindent 14 | trim }}
          ports:
            - {name: postgres, containerPort: 5432}
          {{- /* The image sets the password only on an empty volume, and a volume outlives a change of the Secret. */}}
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - |
                  psql --quiet --set ON_ERROR_STOP=1 --username pacelane postgres <<'SQL'
                  \getenv password POSTGRES_PASSWORD
                  ALTER ROLE pacelane PASSWORD :'password';
                  SQL
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
          {{- /* Over TCP, where the server that the image starts to set up a new volume does not listen. */}}
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1, --username, pacelane]
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $bundled.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {{- include "pacelane.metadata" (list . "postgres" $name) | nindent 2 }}
spec:
  selector: {{- include "pacelane.selector" (list . "postgres") | nindent 4 }}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
{{- end }}
