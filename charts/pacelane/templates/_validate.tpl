{{/* Values that fit the schema and still cannot work. Every mistake is reported at once. */}}
{{- define "pacelane.validate" -}}
{{- $found := "" -}}
{{- range list "routes" "keys" "redis" "database" "names" "pods" "containers" "objects" "service" "traffic" -}}
{{- $found = printf "%s\n%s" $found (include (print "pacelane.mistakes." .) $) -}}
{{- end -}}
{{- with regexFindAll `\S.*` $found -1 | uniq -}}
{{- fail (printf "\n\nThese values cannot work:\n- %s" (join "\n- " .)) -}}
{{- end -}}
{{- end -}}

{{/* Each of the following gives one line for each mistake. */}}

{{- define "pacelane.mistakes.routes" -}}
{{- $config := include "pacelane.routes" . | fromYaml }}
{{- if .Values.existingConfigMap }}
  {{- if .Values.config }}
    config and existingConfigMap are both set; keep one
  {{- end }}
{{- else if $config.Error }}
  config is not a YAML mapping: {{ $config.Error }}
{{- else if not $config.lanes }}
  there are no lanes; set config.lanes.NAME.url to an engine's address, or set existingConfigMap
{{- else }}
  {{- $shapes := include "pacelane.misshapen" (list "config" (pick $config "hosts" "lanes" "routes" "other_models" "keys" "timeouts" "limits" "alerts") "map") }}
  {{ $shapes }}
  {{- if not (trim $shapes) }}
    {{- range $name, $lane := $config.lanes }}
      {{- if not (and (kindIs "map" $lane) (regexMatch `^(https?://|\$\{)` (toString $lane.url))) }}
        config.lanes.{{ $name }} needs a url, such as http://llama-cpp:8080
      {{- else if $lane.discover }}
        {{ include "pacelane.mistakes.discovery" (list $ (print "config.lanes." $name) $lane) }}
      {{- end }}
    {{- end }}
    {{ include "pacelane.misshapen" (list "config.routes" $config.routes "map") }}
    {{- range $name, $route := $config.routes }}
      {{- if kindIs "map" $route }}
        {{ include "pacelane.mistakes.route" (list (print "config.routes." $name) $route $config) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* (list PATH ENTRIES KIND): the entries that are not a "map" or a "slice". The schema cannot see into text. */}}
{{- define "pacelane.misshapen" -}}
{{- range $name, $value := index . 1 }}
  {{- if and $value (not (kindIs (last $) $value)) }}
    {{ first $ }}.{{ $name }} must be {{ eq (last $) "map" | ternary "a mapping, as in {name: value}" "a list, as in [a, b]" }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* (list $ PATH LANE). Of the cluster's Services, the chart can see only those in `extraObjects`. */}}
{{- define "pacelane.mistakes.discovery" -}}
{{- $root := first . }}
{{- $path := index . 1 }}
{{- $lane := last . }}
{{- if not (regexMatch `^dns$|\$\{` (toString $lane.discover)) }}
  {{ $path }}.discover ({{ $lane.discover }}) can only be dns
{{- end }}
{{- $address := regexFind `^https?://[^/?]+` $lane.url | splitList "/" | last | splitList ":" }}
{{- $port := rest $address | first | default (hasPrefix "https" $lane.url | ternary "443" "80") }}
{{- range include "pacelane.extraObjects" $root | fromJsonArray }}
  {{- $object := fromYaml .text }}
  {{- if and (eq (toString $object.kind) "Service") (kindIs "map" $object.metadata) (kindIs "map" $object.spec) }}
    {{- $name := toString $object.metadata.name }}
    {{- $namespace := $object.metadata.namespace | default $root.Release.Namespace | toString }}
    {{- $byShortName := and (eq (first $address) $name) (eq $namespace $root.Release.Namespace) }}
    {{- $byLongName := regexMatch (printf `^%s\.%s(\.svc(\..*)?)?$` $name $namespace) (first $address) }}
    {{- if and (or $byShortName $byLongName) (ne (toString $object.spec.type) "ExternalName") }}
      {{- if ne (toString $object.spec.clusterIP) "None" }}
        {{ $path }} cannot discover pods behind the Service {{ $name }}, which has one address; give {{ .place }} clusterIP: None
      {{- end }}
      {{- range $object.spec.ports }}
        {{- $target := toString .targetPort }}
        {{- if and (eq (toString .port) $port) (regexMatch `^[0-9]+$` $target) (ne $target $port) }}
          {{ $path }} calls pods directly, so the Service {{ $name }} cannot map port {{ $port }} to {{ $target }}; put {{ $target }} in the url
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* (list PATH ROUTE CONFIG) */}}
{{- define "pacelane.mistakes.route" -}}
{{- $path := first . }}
{{- $route := index . 1 }}
{{- $config := last . }}
{{- $shapes := include "pacelane.misshapen" (list $path (pick $route "lanes" "fallback" "steps") "slice") }}
{{- $shapes = print $shapes (include "pacelane.misshapen" (list $path (pick $route "dispatch" "defaults" "overrides") "map")) }}
{{- if kindIs "map" $route.dispatch }}
  {{- $shapes = print $shapes (include "pacelane.misshapen" (list (print $path ".dispatch") (pick $route.dispatch "choices") "map")) }}
{{- end }}
{{ $shapes }}
{{- if not (trim $shapes) }}
  {{- range concat ($route.lanes | default list) ($route.fallback | default list) }}
    {{- $lane := toString . }}
    {{- $known := contains "${" $lane }}
    {{- range keys $config.lanes }}{{ $known = or $known (eq . $lane) (hasPrefix (print . "/") $lane) }}{{ end }}
    {{- range $entry, $settings := $config.lanes }}
      {{- if kindIs "map" $settings }}{{ $known = or $known (and $settings.discover (hasPrefix (print $entry "@") $lane)) }}{{ end }}
    {{- end }}
    {{- if not $known }}
      {{ $path }} names the lane {{ $lane }}; config.lanes has {{ keys $config.lanes | sortAlpha | join ", " }}
    {{- end }}
  {{- end }}
  {{- /* Pairs of a place and the route that it names. */}}
  {{- $parts := list }}
  {{- with $route.dispatch }}
    {{- $parts = list (list "dispatch.ask" .ask) (list "dispatch.default" .default) }}
    {{- range $choice, $_ := .choices | default dict }}{{ $parts = append $parts (list "dispatch.choices" $choice) }}{{ end }}
  {{- end }}
  {{- range $i, $step := $route.steps | default list }}
    {{- $parts = append $parts (list (printf "steps[%d].route" $i) (kindIs "map" $step | ternary $step dict).route) }}
  {{- end }}
  {{- range $parts }}
    {{- $part := toString (last .) }}
    {{- if kindIs "invalid" (last .) }}
      {{ $path }}.{{ first . }} is missing; give it a route's name
    {{- else if not (or (contains "${" $part) (hasKey $config.routes $part)) }}
      {{ $path }}.{{ first . }} names the route {{ $part }}; config.routes has {{ keys $config.routes | sortAlpha | join ", " }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.keys" -}}
{{- $config := include "pacelane.routes" . | fromYaml }}
{{- if and (not .Values.existingConfigMap) (not $config.Error) }}
  {{- if and (include "pacelane.addsKey" .) (not $config.keys) }}
    the chart cannot add its key to config as written; give config keys: {default: {key: "${PACELANE_API_KEY}", admin: true}}
  {{- else if not (or $config.keys .Values.allowAnonymous) }}
    there is no key; set apiKey, existingSecret or config.keys, or set allowAnonymous to serve without one
  {{- end }}
  {{- range $name, $key := kindIs "map" $config.keys | ternary $config.keys dict }}
    {{- range $setting, $value := pick (kindIs "map" $key | ternary $key dict) "routes" "priority" "max_streams" "max_floor" "quota" "expires" }}
      {{- /* In a mapping, Helm writes a blank out as null, so the gateway could not tell that it was one. */}}
      {{- if and (kindIs "invalid" $value) (or (eq $setting "routes") (kindIs "map" $.Values.config)) }}
        config.keys.{{ $name }}.{{ $setting }} has no value, which would lift that limit; give it one, or remove the line
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if and .Values.apiKey $config.keys (not (contains "${PACELANE_API_KEY" (toJson $config.keys))) }}
    apiKey would be ignored, since config has its own keys; give one of them key: ${PACELANE_API_KEY}
  {{- end }}
  {{- if not (or .Values.existingSecret .Values.extraEnvFrom) }}
    {{- $set := include "pacelane.secrets" . | fromJson | keys }}
    {{- range concat (include "pacelane.env" . | fromYamlArray) .Values.extraEnv }}{{ $set = append $set .name }}{{ end }}
    {{- range regexFindAll `\$+\{\w+\}` (pick $config "hosts" "lanes" "keys" | toJson) -1 }}
      {{- if not (or (hasPrefix "$$" .) (has (trimAll "${}" .) $set)) }}
        config reads {{ . }}, which nothing sets; add it to secretEnv, extraEnv or an existingSecret
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if regexMatch `^(\$[A-Za-z_][\w:]*|\$[{(].*|%\w+%|\{\{.*|<.*>|(os\.environ/|env:|vault:|ref\+\w+:|ENC\[).*)$` .Values.apiKey }}
  apiKey looks like a variable or a placeholder, which Helm does not fill in, so it would itself be the admin key; give the secret, or use existingSecret
{{- end }}
{{- if and .Values.agent.token .Values.agent.tokenSecret.name }}
  agent.token and agent.tokenSecret are both set; keep one
{{- end }}
{{- $redis := dict "redis.password" .Values.redis.password "redis.passwordSecret" .Values.redis.passwordSecret.name }}
{{- $database := dict "database.password" (.Values.database).password "database.passwordSecret" ((.Values.database).passwordSecret).name }}
{{- $agent := dict "agent.token" .Values.agent.token "agent.tokenSecret" .Values.agent.tokenSecret.name }}
{{- range $variable, $others := dict "PACELANE_API_KEY" (pick .Values "apiKey") "PACELANE_REDIS_PASSWORD" $redis "PACELANE_DATABASE_PASSWORD" $database "PACELANE_AGENT_TOKEN" $agent }}
  {{- range $other, $value := $others }}
    {{- if and $value (get $.Values.secretEnv $variable) }}
      secretEnv.{{ $variable }} and {{ $other }} are both set; keep one
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.redis" -}}
{{- $redis := .Values.redis }}
{{- if and (include "pacelane.severalReplicas" .) (not (include "pacelane.redisUrl" .)) }}
  several replicas without Redis would each fill every lane; set redis.url, or redis.bundled.enabled to auto
{{- end }}
{{- if and $redis.url (include "pacelane.bundlesRedis" .) }}
  redis.url and redis.bundled.enabled are both set; keep one
{{- end }}
{{- if and $redis.url (not (regexMatch `^rediss?://([^/?]*@)?(\[[^\]]+\]|[^/?:@]+)(:[0-9]+)?(/[0-9]*)?(\?.*)?$` $redis.url)) }}
  redis.url must have the form redis://host:6379/0, with numbers for the port and the database
{{- end }}
{{- if regexMatch `://[^/]*:[^/]*@|[?&]password=` $redis.url }}
  redis.url would show its password in the Deployment; move that to redis.password or redis.passwordSecret
{{- end }}
{{- if and $redis.password $redis.passwordSecret.name }}
  redis.password and redis.passwordSecret are both set; keep one
{{- end }}
{{- if and $redis.caSecret.name (not (hasPrefix "rediss://" $redis.url)) }}
  redis.caSecret is for TLS; give redis.url a rediss:// address
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.database" -}}
{{- with .Values.database }}
  {{- if not (and .passwordSecret .caSecret (.bundled).image) }}
    database lacks its defaults, which --reuse-values leaves out; upgrade with --reset-then-reuse-values
  {{- end }}
  {{- with .url }}
    {{- if include "pacelane.bundlesPostgres" $ }}
      database.url and database.bundled.enabled are both set; keep one
    {{- end }}
    {{- if regexMatch `://[^/]*:.*@|[?&]password=` . }}
      database.url would show its password in the Deployment; move that to database.password or database.passwordSecret
    {{- else if not (regexMatch `^postgres(ql)?://([^/?\s]*@)?(\[[^\]]+\]|[^/?:@\s]+)(:[0-9]+)?(/[^/?\s]*)?(\?\S*)?$` .) }}
      database.url must have the form postgresql://user@host:5432/database
    {{- end }}
  {{- end }}
  {{- if and .password (.passwordSecret).name }}
    database.password and database.passwordSecret are both set; keep one
  {{- end }}
  {{- if and (.caSecret).name (not .url) }}
    database.caSecret is for a PostgreSQL of your own; set database.url
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.names" -}}
{{- range $value, $name := pick .Values "nameOverride" "fullnameOverride" }}
  {{- if not (regexMatch `^([a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?)?$` $name) }}
    {{ $value }} ({{ $name }}) cannot name an object; use up to 63 lower-case letters, digits and inner hyphens
  {{- end }}
{{- end }}
{{- with include "pacelane.fullname" . | regexFind `^[0-9].*` }}
  a Service's name ({{ . }}) must start with a letter; set fullnameOverride to one that does
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.pods" -}}
{{- with .Values.terminationGracePeriodSeconds }}
  {{- $least := $.Values.existingConfigMap | empty | ternary (include "pacelane.drainSeconds" $) $.Values.preStopSeconds | int }}
  {{- if le (int .) $least }}
    terminationGracePeriodSeconds ({{ int . }}) would cut streams; make it more than preStopSeconds plus timeouts.shutdown (at least {{ $least }}), or leave it out
  {{- end }}
{{- end }}
{{- with .Values.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    autoscaling.minReplicas ({{ .minReplicas }}) is more than autoscaling.maxReplicas ({{ .maxReplicas }})
  {{- end }}
  {{- if and .enabled (not (($.Values.resources).requests).cpu) }}
    autoscaling measures use against resources.requests.cpu; set that
  {{- end }}
{{- end }}
{{- range $own := include "pacelane.env" . | fromYamlArray }}
  {{- range $.Values.extraEnv }}
    {{- if eq .name $own.name }}
      extraEnv sets {{ .name }}, which the chart sets from its own values; remove it
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.containers" -}}
{{- $names := list "gateway" }}
{{- $volumes := include "pacelane.authorities" . | fromJson | keys | sortAlpha | concat (list "config" "state") }}
{{- range .Values.extraVolumes }}{{ $volumes = append $volumes .name }}{{ end }}
{{- range $value, $containers := pick .Values "extraContainers" "initContainers" }}
  {{- range $containers }}
    {{- $path := printf "%s (%s)" $value .name }}
    {{- if has .name $names }}
      {{ $path }} has the name of another container in the pod; rename it
    {{- end }}
    {{- $names = append $names .name }}
    {{- range .volumeMounts }}
      {{- if not (has .name $volumes) }}
        {{ $path }} mounts the volume {{ .name }}; the pod has {{ join ", " $volumes }}, so add it to extraVolumes
      {{- end }}
    {{- end }}
    {{- $runsBesideGateway := or (eq $value "extraContainers") (eq (toString .restartPolicy) "Always") }}
    {{- if $runsBesideGateway }}
      {{- range .ports }}
        {{- if and (eq (int .containerPort) 8400) (eq (.protocol | default "TCP") "TCP") }}
          {{ $path }} listens on 8400, which is the gateway's port; give it another
        {{- end }}
      {{- end }}
      {{- /* A limit with no request counts as the request. */}}
      {{- if and $.Values.autoscaling.enabled (not (or ((.resources).requests).cpu ((.resources).limits).cpu)) }}
        {{ $path }} has no resources.requests.cpu, without which autoscaling cannot measure the pod; set that
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.objects" -}}
{{- range include "pacelane.extraObjects" . | fromJsonArray }}
  {{- $object := fromYaml .text }}
  {{- if $object.Error }}
    {{ .place }} is not a YAML mapping once filled in: {{ $object.Error }}
  {{- else if not (and $object.apiVersion $object.kind (kindIs "map" $object.metadata) $object.metadata.name) }}
    {{ .place }} needs apiVersion, kind and metadata.name
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.service" -}}
{{- $service := .Values.service }}
{{- if and $service.nodePort (eq $service.type "ClusterIP") }}
  service.nodePort needs a service.type of NodePort or LoadBalancer
{{- end }}
{{- if and $service.loadBalancerSourceRanges (ne $service.type "LoadBalancer") }}
  service.loadBalancerSourceRanges would restrict nothing; set service.type to LoadBalancer, or use networkPolicy.from
{{- end }}
{{- range $service.loadBalancerSourceRanges }}
  {{- $octet := `(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])` }}
  {{- $ipv4 := printf `^(%s\.){3}%s/(3[0-2]|[12]?[0-9])$` $octet $octet }}
  {{- $ipv6 := `^[0-9a-fA-F]*:[0-9a-fA-F:]+/(12[0-8]|1[01][0-9]|[1-9]?[0-9])$` }}
  {{- if not (or (regexMatch $ipv4 .) (regexMatch $ipv6 .)) }}
    service.loadBalancerSourceRanges has {{ . }}, which is not a range; write it as 10.0.0.0/8, or 192.0.2.7/32 for one address
  {{- end }}
{{- end }}
{{- end -}}

{{- define "pacelane.mistakes.traffic" -}}
{{- range $name, $way := pick .Values "ingress" "httpRoute" }}
  {{- if and $way.enabled $way.timeoutSeconds }}
    {{- $least := include "pacelane.silentSeconds" $ | int }}
    {{- if le (int $way.timeoutSeconds) $least }}
      {{ $name }}.timeoutSeconds ({{ $way.timeoutSeconds }}) would cut queued requests; make it more than the longest max_wait plus timeouts.heartbeat ({{ $least }})
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.hosts) }}
  ingress.hosts is empty; name the host that clients will use
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  httpRoute.parentRefs is empty; name the Gateway that will carry the route
{{- end }}
{{- end -}}
