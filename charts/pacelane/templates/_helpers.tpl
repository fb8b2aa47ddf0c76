{{/* Names, labels, and what all pods have in common. A `(list $ X)` argument is the root context and X. */}}

{{- define "pacelane.fullname" -}}
{{- $name := .Values.nameOverride | default .Chart.Name -}}
{{- $derived := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- .Values.fullnameOverride | default $derived | replace "." "-" | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* (list $ SUFFIX). A long name gives way to the suffix, which is what tells objects apart. */}}
{{- define "pacelane.nameOf" -}}
{{- $suffix := last . -}}
{{- include "pacelane.fullname" (first .) | trunc (sub 62 (len $suffix) | int) | trimSuffix "-" }}-{{ $suffix }}
{{- end -}}

{{/* (list $ COMPONENT) */}}
{{- define "pacelane.selector" -}}
{{- $root := first . -}}
app.kubernetes.io/name: {{ $root.Values.nameOverride | default $root.Chart.Name | quote }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* (list $ COMPONENT MORE_LABELS). No version is among them, so a new chart restarts only the pods that it changes. */}}
{{- define "pacelane.podLabels" -}}
{{- $selector := include "pacelane.selector" (initial .) | fromYaml -}}
{{- merge $selector (last .) (first .).Values.commonLabels | toYaml -}}
{{- end -}}

{{/* (list $ COMPONENT NAME), and optionally more labels. */}}
{{- define "pacelane.metadata" -}}
{{- $root := first . -}}
{{- $labels := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ := set $labels "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") -}}
{{- range slice . 3 }}{{ $_ := merge $labels . }}{{ end -}}
name: {{ index . 2 }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- include "pacelane.podLabels" (list $root (index . 1) $labels) | nindent 2 }}
{{- end -}}

{{/* (list $ IMAGE) */}}
{{- define "pacelane.image" -}}
{{- $image := last . -}}
{{- $tag := $image.tag | default (first .).Chart.AppVersion -}}
image: {{ printf "%s%s" $image.repository ($image.digest | empty | ternary (print ":" $tag) (print "@" $image.digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{- toYaml (first .).Values.securityContext | nindent 2 }}
{{- end -}}

{{/* (list $ VALUES), where VALUES may have nodeSelector, tolerations and affinity. */}}
{{- define "pacelane.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
{{- /* Service links would set PACELANE_AGENT_PORT and its like to tcp:// addresses. */}}
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- $shared := pick $values "imagePullSecrets" "priorityClassName" "serviceAccountName" -}}
{{- range $field, $value := merge $shared (pick (last .) "nodeSelector" "tolerations" "affinity") }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* (PATHS), as a list of {path, exact}. Ollama's command line asks for / before anything under /api. */}}
{{- define "pacelane.exposedPaths" -}}
{{- range . }}
- {path: {{ quote . }}, exact: false}
{{- end }}
{{- if and (has "/api" .) (not (has "/" .)) }}
- {path: /, exact: true}
{{- end }}
{{- end -}}

{{/*
"true" if each pod gets a volume. With `auto`, an installed release stays as it is, since a change of kind would replace
all its pods at once. A new one gets volumes if a storage class can provide them. `helm template` sees no cluster.
*/}}
{{- define "pacelane.persists" -}}
{{- $persistence := .Values.persistence | default dict -}}
{{- $name := include "pacelane.fullname" . -}}
{{- if ne (toString $persistence.enabled) "auto" -}}
  {{- if $persistence.enabled }}true{{ end -}}
{{- else if lookup "apps/v1" "StatefulSet" .Release.Namespace $name -}}
  true
{{- else if and .Release.IsInstall (not (lookup "apps/v1" "Deployment" .Release.Namespace $name)) -}}
  {{- if or $persistence.storageClass (include "pacelane.hasDefaultStorageClass" .) }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* Text, or nothing. */}}
{{- define "pacelane.hasDefaultStorageClass" -}}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items -}}
{{- if eq (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .) "true" }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* A history has one writer, so each pod needs a volume of its own, which only a StatefulSet gives. */}}
{{- define "pacelane.workloadKind" -}}
{{- include "pacelane.persists" . | empty | ternary "Deployment" "StatefulSet" -}}
{{- end -}}

{{- define "pacelane.mostReplicas" -}}
{{- .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas .Values.replicaCount | int -}}
{{- end -}}

{{/* "true" or nothing. */}}
{{- define "pacelane.severalReplicas" -}}
{{- if gt (include "pacelane.mostReplicas" . | int) 1 }}true{{ end -}}
{{- end -}}

{{/* "true" or nothing. */}}
{{- define "pacelane.bundlesRedis" -}}
{{- $enabled := toString .Values.redis.bundled.enabled -}}
{{- $needed := and (include "pacelane.severalReplicas" .) (not .Values.redis.url) -}}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") $needed) }}true{{ end -}}
{{- end -}}

{{- define "pacelane.redisUrl" -}}
{{- $redis := .Values.redis -}}
{{- if include "pacelane.bundlesRedis" . -}}
redis://{{ include "pacelane.nameOf" (list . "redis") }}:6379/0
{{- else if $redis.caSecret.name -}}
{{ $redis.url }}{{ contains "?" $redis.url | ternary "&" "?" }}ssl_ca_certs=/etc/redis-ca/{{ $redis.caSecret.key }}
{{- else -}}
{{ $redis.url }}
{{- end -}}
{{- end -}}
