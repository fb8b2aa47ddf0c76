{{/* Where jobs are kept. `helm upgrade --reuse-values` from a chart that had no `database` leaves it out. */}}

{{/*
"true" or nothing. With `auto`, an installed release stays as it is, since its jobs would not move. A new one needs a
database if it has Redis, and gets one if the cluster was found to have volumes for it.
*/}}
{{- define "pacelane.bundlesPostgres" -}}
{{- $enabled := toString ((.Values.database).bundled).enabled -}}
{{- if eq $enabled "true" -}}
  true
{{- else if and (eq $enabled "auto") (not .Values.database.url) -}}
  {{- if lookup "apps/v1" "StatefulSet" .Release.Namespace (include "pacelane.postgresName" .) -}}
    true
  {{- else if and .Release.IsInstall (include "pacelane.redisUrl" .) (eq (toString (.Values.persistence).enabled) "auto") -}}
    {{- include "pacelane.persists" . -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* A StatefulSet's pods get a label of its name and 11 more characters, and a label has 63 at most. */}}
{{- define "pacelane.postgresName" -}}
{{- include "pacelane.fullname" . | trunc 43 | trimSuffix "-" }}-postgres
{{- end -}}

{{/* Text, or nothing. */}}
{{- define "pacelane.databaseUrl" -}}
{{- $database := .Values.database | default dict -}}
{{- if include "pacelane.bundlesPostgres" . -}}
postgresql://pacelane@{{ include "pacelane.postgresName" . }}:5432/pacelane
{{- else if and $database.url ($database.caSecret).name -}}
{{- $mode := contains "sslmode=" $database.url | ternary "" "sslmode=verify-full&" -}}
{{ $database.url }}{{ contains "?" $database.url | ternary "&" "?" }}{{ $mode }}sslrootcert=/etc/database-ca/{{ $database.caSecret.key }}
{{- else -}}
{{ $database.url | default "" }}
{{- end -}}
{{- end -}}

{{/* "true" if jobs have a place that outlives a pod, and that every replica sees. */}}
{{- define "pacelane.keepsJobs" -}}
{{- $alone := and (include "pacelane.persists" .) (not (include "pacelane.redisUrl" .)) -}}
{{- if or $alone (include "pacelane.databaseUrl" .) }}true{{ end -}}
{{- end -}}
