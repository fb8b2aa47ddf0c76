# Prometheus alert rules. They apply to any scrape job with "pacelane" in its name.
# Every replica reports on every lane and GPU, so gauges are joined with max or min, and counters with sum.
groups:
  - name: pacelane
    rules:
      - alert: PacelaneDown
        expr: absent(up{job=~".*pacelane.*"}) or max by (namespace, job) (up{job=~".*pacelane.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Pacelane replica answers.
          description: Read the gateway's log. It does not start with a mistake in routes.yaml.

      - alert: PacelaneRequestsFailing
        expr: |
          sum by (namespace, job, route) (rate(pacelane_requests_total{job=~".*pacelane.*", code=~"lane_failed|lane_timeout|no_lane_available"}[5m]))
          / sum by (namespace, job, route) (rate(pacelane_requests_total{job=~".*pacelane.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} find no working lane."
          description: "`pacelane status` says which lanes are down, and since when."

      - alert: PacelaneLaneDown
        expr: max by (namespace, job, lane) (pacelane_lane_state{job=~".*pacelane.*", state=~"down|resting"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The lane {{ $labels.lane }} is down, or keeps failing requests.
          description: "`pacelane status` gives the cause. For planned work, drain the lane first."

      - alert: PacelaneFloorsMissed
        expr: |
          sum by (namespace, job, lane) (increase(pacelane_floors_total{job=~".*pacelane.*", outcome="missed"}[15m]))
          / (sum by (namespace, job, lane) (increase(pacelane_floors_total{job=~".*pacelane.*", outcome=~"kept|missed"}[15m])) >= 20) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of streams on {{ $labels.lane }} miss their floor."
          description: Look for load on its GPUs that bypasses the gateway, and for a neighbour that routes.yaml omits.

      - alert: PacelaneStartsMissed
        expr: |
          sum by (namespace, job, route) (increase(pacelane_starts_total{job=~".*pacelane.*", outcome="missed"}[15m]))
          / (sum by (namespace, job, route) (increase(pacelane_starts_total{job=~".*pacelane.*"}[15m])) >= 20) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} miss their start target."
          description: "`pacelane explain {{ $labels.route }}` says what is in the way. Batch work needs `priority: low` to make room."

      - alert: PacelaneServingBelowFloor
        expr: sum by (namespace, job, route) (rate(pacelane_floors_total{job=~".*pacelane.*", outcome="below"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No lane of {{ $labels.route }} can reach its floor.
          description: "`pacelane explain {{ $labels.route }}` gives each lane's speed. A model may have spilled onto the CPU."

      - alert: PacelaneQueueRefusing
        expr: |
          sum by (namespace, job, route) (rate(pacelane_requests_total{job=~".*pacelane.*", code=~"queue_timeout|queue_full"}[5m]))
          / sum by (namespace, job, route) (rate(pacelane_requests_total{job=~".*pacelane.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} are refused by the queue."
          description: The route needs another lane or a lower floor. `pacelane explain {{ $labels.route }}` names the rule that binds.

      - alert: PacelaneLedgerDisconnected
        expr: pacelane_ledger_connected{job=~".*pacelane.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.instance }} cannot reach Redis.
          description: Until it can, it serves its share of each lane or refuses, as --redis-outage says.

      - alert: PacelaneConfigRejected
        expr: min by (namespace, job) (pacelane_config_valid{job=~".*pacelane.*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: routes.yaml has a mistake.
          description: Running replicas keep the last good file, but a new one cannot start. `pacelane status` shows the mistake.

  - name: pacelane-gpus
    rules:
      - alert: PacelaneGpuFault
        expr: max by (namespace, job, host, gpu) (pacelane_gpu_faulted{job=~".*pacelane.*"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.host }} is lost, or reported a serious Xid error.
          description: Its lanes are out of service. The host's kernel log has the detail.

      - alert: PacelaneGpuThrottled
        expr: max by (namespace, job, host, gpu) (avg_over_time(pacelane_gpu_throttled{job=~".*pacelane.*"}[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.host }} is throttled most of the time.
          description: "`pacelane status` says whether heat or power is the cause."

      - alert: PacelaneAgentSilent
        expr: max by (namespace, job, host) (pacelane_agent_up{job=~".*pacelane.*"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.host }} does not answer.
          description: Traffic is unaffected, but a GPU fault there now shows only when requests fail.
