# Every optional object that needs no custom resource definition.
config:
  hosts:
    volta:
      agent: http://pacelane-agent-volta:8401
      agent_token: ${PACELANE_AGENT_TOKEN}
  lanes:
    draft:
      url: http://llama-cpp:8080
      host: volta
      gpus: [0, 1]
  routes:
    drafter: {lanes: [draft], floor: 40}
  keys:
    ops: {key: "${PACELANE_API_KEY}", admin: true}
    batch: {key: "${BATCH_KEY}", priority: low}
apiKey: not-a-secret
secretEnv:
  BATCH_KEY: not-a-secret-either
autoscaling:
  enabled: true
database:
  bundled: {enabled: true}
ingress:
  enabled: true
  hosts: [llm.example.com]
  tls: [{hosts: [llm.example.com], secretName: llm-tls}]
networkPolicy:
  enabled: true
  from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}}]
  egress: [{to: [{podSelector: {matchLabels: {app: llama-cpp}}}]}]
grafanaDashboard:
  enabled: true
agent:
  enabled: true
  nodes: {volta: gpu-01.example.com}
