# `config.lanes` and a key are all that is needed. docs/kubernetes.md explains the rest.

# ---- Routes

# routes.yaml, as a mapping or as text (--set-file config=routes.yaml). A change reloads without a restart.
#   config:
#     lanes:
#       draft: {url: http://llama-cpp:8080, discover: dns}    # a headless Service: see extraObjects
config:
# In place of `config`: a ConfigMap of your own, and the entry in it that holds routes.yaml.
existingConfigMap: ""
existingConfigMapKey: routes.yaml

# ---- Keys

# Stored in a Secret as PACELANE_API_KEY. If `config` has no `keys`, this is its one key, and an admin key.
apiKey: ""
# More variables for that Secret, which routes.yaml reads as ${NAME}.
secretEnv: {}
# A Secret of your own, whose entries become variables. If `config` has no `keys`, it must hold PACELANE_API_KEY.
existingSecret: ""
# Serve with no keys at all. Whoever can reach the Service can then use, and drain, every lane.
allowAnonymous: false

# ---- Gateway

replicaCount: 2
logLevel: info

# No image is published. Build the repository's Dockerfile, and push it to where your nodes can pull it.
image:
  repository: pacelane
  tag: ""     # default: the chart's appVersion
  digest: ""  # sha256:..., in place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

service:
  type: ClusterIP
  port: 8400
  nodePort:                     # for NodePort or LoadBalancer. Default: the cluster picks one
  loadBalancerSourceRanges: []  # such as 10.0.0.0/8. Empty: any address
  annotations: {}

# A replica uses at most one core. A CPU limit would stall its streams, and count against their floors.
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# How long a stopping pod keeps serving while proxies take it off their lists.
preStopSeconds: 10
# Default: preStopSeconds + `timeouts.shutdown` in `config` (600 if not given) + 20.
terminationGracePeriodSeconds:

# Timing only. None of these depends on a lane or on Redis.
startupProbe: {periodSeconds: 2, timeoutSeconds: 3, failureThreshold: 60}
readinessProbe: {periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 3}
livenessProbe: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}

# Made only for several replicas.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 4
  targetCPUUtilizationPercentage: 200  # of the request, so half a core
  behavior: {}

# A constraint with no labelSelector selects this release's gateway pods.
topologySpreadConstraints:
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
podLabels: {}
extraEnv: []  # such as OTEL_EXPORTER_OTLP_ENDPOINT
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []
hostAliases: []  # such as {ip: 192.0.2.7, hostnames: [volta]}

# More containers for the gateway's pods. One with no securityContext gets the chart's.
extraContainers: []
# With `restartPolicy: Always`, one of these is a sidecar that outlasts the gateway's last stream.
initContainers: []

# More objects for the release, each a mapping or text. Both are filled in as templates.
#   extraObjects:
#     - {apiVersion: v1, kind: Service, metadata: {name: llama-cpp},
#        spec: {clusterIP: None, selector: {app: llama-cpp}, ports: [{port: 8080}]}}
extraObjects: []

# Keeps each pod's state folder, with its history and profiles, on a volume of its own. The pods are then a StatefulSet.
persistence:
  enabled: auto     # auto: for a new release, if there is a storage class. An installed release stays as it is
  size: 3Gi         # more than limits.history_bytes
  storageClass: ""  # default: the cluster's

# ---- Every pod and object

nameOverride: ""
fullnameOverride: ""
commonLabels: {}
priorityClassName: ""
# Pacelane never calls the Kubernetes API, so no token is mounted whichever account is named.
serviceAccountName: ""

# These meet the "restricted" Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# ---- Redis, through which replicas share their limits

redis:
  # A Redis of your own: redis://host:6379/0, or rediss:// for TLS.
  url: ""
  # The password, or a Secret of your own that holds it. With neither, the bundled Redis gets a random one.
  password: ""
  passwordSecret: {name: "", key: password}
  # For rediss:// with a private CA.
  caSecret: {name: "", key: ca.crt}
  # Keeps releases that use one Redis apart. Default: pacelane
  prefix: ""
  # While Redis is unreachable, a replica serves its `share` of each lane, or will `refuse` requests.
  outage: share
  # One pod, with nothing on disk.
  bundled:
    enabled: auto  # auto: when there can be several replicas and `url` is empty
    image:
      repository: docker.io/library/redis
      tag: 8.2-alpine
      digest: ""
      pullPolicy: IfNotPresent
    resources:
      requests: {cpu: 50m, memory: 64Mi}
      limits: {memory: 256Mi}
    nodeSelector: {}
    tolerations: []
    affinity: {}

# ---- PostgreSQL, which keeps jobs. Only a replica with a volume and no Redis does without; others refuse jobs.

database:
  # A PostgreSQL of your own: postgresql://user@host:5432/database
  url: ""
  # The password, or a Secret of your own that holds it. With neither, the bundled PostgreSQL gets a random one.
  password: ""
  passwordSecret: {name: "", key: password}
  # A CA to verify `url` against.
  caSecret: {name: "", key: ca.crt}
  # One pod, on a volume. Nothing backs it up.
  bundled:
    # auto: for a new release with Redis and no `url`, if persistence's `auto` gives it volumes. An installed release
    # stays as it is.
    enabled: auto
    size: 20Gi        # more than jobs.max_stored_bytes for each key that sends jobs
    storageClass: ""  # default: persistence.storageClass, or the cluster's
    image:
      repository: docker.io/library/postgres
      tag: 17-alpine  # another major version cannot read the volume
      digest: ""
      pullPolicy: IfNotPresent
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 1Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}

# ---- Traffic from outside. Add /ui and /admin for the dashboard. With /api, the bare / that Ollama's clients ask for is
# routed too. /metrics needs no key, so it is left out.

ingress:
  enabled: false
  className: ""
  hosts: []
  paths: [/v1, /api, /health]
  tls: []
  # The longest silence, which for a reply that is not streamed is the whole request.
  timeoutSeconds: 3600
  # Added to the chart's annotations for ingress-nginx, and winning over them.
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [/v1, /api, /health]
  # The longest request, from its arrival to its last token. 0: no limit.
  timeoutSeconds: 3600
  annotations: {}

networkPolicy:
  enabled: false
  # Peers that may reach the gateway, your ingress controller and Prometheus among them. Empty: this namespace.
  from: []
  # Egress rules for your lanes, and any Redis, PostgreSQL, webhook or collector of your own. Empty: no restriction.
  # DNS, the bundled Redis and PostgreSQL, and `agent.nodes` are added.
  egress: []

# ---- Monitoring

serviceMonitor:
  enabled: false
  interval: 15s
  # A Secret of your own that holds an admin key, without which /metrics has no series by key.
  # Default: an admin key that `config` reads from the chart's Secret or from existingSecret.
  keySecret: {name: "", key: key}
  labels: {}

# files/alerts.yaml, narrowed to this release.
prometheusRule:
  enabled: false
  labels: {}

# files/dashboard.json, in a ConfigMap for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# ---- `pacelane agent`, which reports on a node's GPUs without claiming one

agent:
  enabled: false
  # Host name to node name. Each gets a pod and a Service, at http://<fullname>-agent-<host name>:8401.
  # Empty: every node that matches `nodeSelector` gets a pod on `hostPort`, which Pod Security must then allow.
  nodes: {}
  nodeSelector: {}  # default: nvidia.com/gpu.present=true
  hostPort: 8401
  # The token, or a Secret of your own that holds it. With neither, it is random.
  # routes.yaml reads it as ${PACELANE_AGENT_TOKEN}.
  token: ""
  tokenSecret: {name: "", key: token}
  # The runtime that mounts NVIDIA's libraries. Empty where that is the default runtime.
  runtimeClassName: nvidia
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 256Mi}
