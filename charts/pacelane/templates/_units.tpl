{{/* Durations and sizes in routes.yaml, read as gateway/config/units.py reads them. */}}

{{/* (list SECTION KEY DEFAULT): whole seconds, rounded up. */}}
{{- define "pacelane.seconds" -}}
{{- $units := dict "ms msec millisecond milliseconds" 0.001 "s sec secs second seconds" 1 "m min mins minute minutes" 60 "h hr hrs hour hours" 3600 "d day days" 86400 -}}
{{- include "pacelane.quantity" (concat . (list $units "a number of seconds, or a duration such as 90s or 2m")) -}}
{{- end -}}

{{/* (list SECTION KEY DEFAULT): bytes. */}}
{{- define "pacelane.bytes" -}}
{{- $units := dict "b byte bytes" 1 "kb" 1000 "mb" 1000000 "gb" 1000000000 "k ki kib" 1024 "m mi mib" 1048576 "g gi gib" 1073741824 -}}
{{- include "pacelane.quantity" (concat . (list $units "a number of bytes, or a size such as 32 MiB")) -}}
{{- end -}}

{{/* (list SECTION KEY DEFAULT UNITS ADVICE). A ${VARIABLE} counts as its own default, or else as DEFAULT. */}}
{{- define "pacelane.quantity" -}}
{{- $key := index . 1 -}}
{{- $factors := dict -}}
{{- range $names, $factor := index . 3 }}{{ range splitList " " $names }}{{ $_ := set $factors . $factor }}{{ end }}{{ end -}}
{{- $given := get (kindIs "map" (first .) | ternary (first .) dict) $key -}}
{{- $text := kindIs "invalid" $given | ternary "" (toString $given) -}}
{{- $text = regexReplaceAll `\$\{\w+:-([^}]*)\}` $text "${1}" | lower | trim -}}
{{- $term := printf `([0-9]+\.?[0-9]*|\.[0-9]+)[\s\pZ]*(%s)[\s\pZ]*` (keys $factors | join "|") -}}
{{- $total := 0 -}}
{{- if or (not $text) (contains "${" $text) -}}
  {{- $total = index . 2 -}}
{{- else if regexMatch `^\+?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?$` $text -}}
  {{- $total = replace "_" "" $text -}}
{{- else if regexMatch (printf "^(%s)+$" $term) $text -}}
  {{- range regexFindAll `[0-9.]+[^0-9.]+` $text -1 -}}
    {{- $total = addf $total (mulf (regexFind `[0-9.]+` .) (get $factors (regexFind `[a-z]+` .))) -}}
  {{- end -}}
{{- else -}}
  {{- fail (printf "\n\nThese values cannot work:\n- %s in config (%v) must be %s" $key $given (last .)) -}}
{{- end -}}
{{- ceil $total | int64 -}}
{{- end -}}
