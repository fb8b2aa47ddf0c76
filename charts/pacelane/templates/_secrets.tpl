{{/* The entries of the chart's Secret, as JSON. */}}
{{- define "pacelane.secrets" -}}
{{- /* Kept in .Values, so that every template sees the same random ones. */ -}}
{{- if not (hasKey .Values "_secrets") -}}
{{- $entries := deepCopy .Values.secretEnv -}}
{{- with .Values.apiKey }}{{ $_ := set $entries "PACELANE_API_KEY" . }}{{ end -}}
{{- with .Values.redis -}}
{{- if or .password (and (include "pacelane.bundlesRedis" $) (not .passwordSecret.name)) -}}
{{- $_ := set $entries "PACELANE_REDIS_PASSWORD" (.password | default $entries.PACELANE_REDIS_PASSWORD | default (include "pacelane.random" (list $ "PACELANE_REDIS_PASSWORD"))) -}}
{{- end -}}
{{- end -}}
{{- with .Values.database -}}
{{- if or .password (and (include "pacelane.bundlesPostgres" $) (not (.passwordSecret).name)) -}}
{{- $_ := set $entries "PACELANE_DATABASE_PASSWORD" (.password | default $entries.PACELANE_DATABASE_PASSWORD | default (include "pacelane.random" (list $ "PACELANE_DATABASE_PASSWORD"))) -}}
{{- end -}}
{{- end -}}
{{- with .Values.agent -}}
{{- if and .enabled (not .tokenSecret.name) -}}
{{- $_ := set $entries "PACELANE_AGENT_TOKEN" (.token | default $entries.PACELANE_AGENT_TOKEN | default (include "pacelane.random" (list $ "PACELANE_AGENT_TOKEN"))) -}}
{{- end -}}
{{- end -}}
{{- $_ := set .Values "_secrets" $entries -}}
{{- end -}}
{{- get .Values "_secrets" | toJson -}}
{{- end -}}

{{/* (list $ ENTRY): what the installed Secret holds, so that an upgrade keeps it, or else a new random string. */}}
{{- define "pacelane.random" -}}
{{- $root := first . -}}
{{- $installed := lookup "v1" "Secret" $root.Release.Namespace (include "pacelane.nameOf" (list $root "env")) -}}
{{- dig "data" (last .) "" $installed | b64dec | default (randAlphaNum 32) -}}
{{- end -}}

{{/* (list $ VARIABLE REFERENCE): an `env` item from the Secret that REFERENCE names, or from the chart's if it has one. */}}
{{- define "pacelane.secretVariable" -}}
{{- $root := first . -}}
{{- $variable := index . 1 -}}
{{- $own := dict "name" (include "pacelane.nameOf" (list $root "env")) "key" $variable -}}
{{- if or (last .).name (hasKey (include "pacelane.secrets" $root | fromJson) $variable) -}}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {{- (last .).name | empty | ternary $own (last .) | toYaml | nindent 6 }}
{{- end -}}
{{- end -}}

{{/* The Secrets' entries that hold a private CA, by the name of their volume, as JSON. */}}
{{- define "pacelane.authorities" -}}
{{- $found := dict -}}
{{- range $server, $values := pick .Values "redis" "database" -}}
{{- if (($values).caSecret).name }}{{ $_ := set $found (print $server "-ca") $values.caSecret }}{{ end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}

{{/* (list $ ENTRY): changes with that entry. Variables are read only at start, so the pod has to be replaced. */}}
{{- define "pacelane.checksumOf" -}}
checksum/secret: {{ get (include "pacelane.secrets" (first .) | fromJson) (last .) | sha256sum | quote }}
{{- end -}}

{{/*
The Secret's entry that holds an admin key for Prometheus, as YAML, or nothing. It is never a guess, since the
Prometheus Operator drops a ServiceMonitor whose entry does not exist.
*/}}
{{- define "pacelane.scrapeKey" -}}
{{- $keys := (include "pacelane.routes" . | fromYaml).keys -}}
{{- $variables := .Values.existingConfigMap | empty | ternary list (list "PACELANE_API_KEY") -}}
{{- range kindIs "map" $keys | ternary $keys dict -}}
  {{- if and (kindIs "map" .) (eq (toString .admin) "true") (not .expires) (regexMatch `^\$\{\w+\}$` (toString .key)) -}}
    {{- $variables = append $variables (trimAll "${}" .key) -}}
  {{- end -}}
{{- end -}}
{{- range .Values.extraEnv }}{{ $variables = without $variables .name }}{{ end -}}
{{- $found := list -}}
{{- with .Values.serviceMonitor.keySecret }}{{ if .name }}{{ $found = list . }}{{ end }}{{ end -}}
{{- $own := include "pacelane.secrets" . | fromJson -}}
{{- range $variables -}}
  {{- if hasKey $own . -}}
    {{- if not (hasPrefix "sha256:" (get $own .)) -}}
      {{- $found = append $found (dict "name" (include "pacelane.nameOf" (list $ "env")) "key" .) -}}
    {{- end -}}
  {{- else if and $.Values.existingSecret (not $.Values.extraEnvFrom) (not $.Values.existingConfigMap) -}}
    {{- $found = append $found (dict "name" $.Values.existingSecret "key" .) -}}
  {{- end -}}
{{- end -}}
{{- with $found }}{{ first . | toYaml }}{{ end -}}
{{- end -}}
