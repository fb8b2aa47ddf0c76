# For `promtool test rules`: a fleet with every kind of trouble, and a sound one.
rule_files: [../../charts/pacelane/files/alerts.yaml]
tests:
  - name: trouble
    interval: 1m
    input_series:
      - {series: 'up{job="pacelane", instance="a"}', values: 0x60}
      - {series: 'pacelane_requests_total{job="pacelane", route="chat", code="ok"}', values: 0+80x60}
      - {series: 'pacelane_requests_total{job="pacelane", route="chat", code="lane_failed"}', values: 0+10x60}
      - {series: 'pacelane_requests_total{job="pacelane", route="chat", code="queue_timeout"}', values: 0+10x60}
      - {series: 'pacelane_floors_total{job="pacelane", route="chat", lane="a", outcome="kept"}', values: 0+8x60}
      - {series: 'pacelane_floors_total{job="pacelane", route="chat", lane="a", outcome="missed"}', values: 0+2x60}
      - {series: 'pacelane_floors_total{job="pacelane", route="chat", lane="a", outcome="below"}', values: 0+1x60}
      - {series: 'pacelane_starts_total{job="pacelane", route="chat", outcome="kept"}', values: 0+8x60}
      - {series: 'pacelane_starts_total{job="pacelane", route="chat", outcome="missed"}', values: 0+2x60}
      # A lane that alternates between two bad states is one alert, whose timer keeps running.
      - {series: 'pacelane_lane_state{job="pacelane", lane="a", state="down"}', values: 1x27 0x32}
      - {series: 'pacelane_lane_state{job="pacelane", lane="a", state="resting"}', values: 0x27 1x32}
      - {series: 'pacelane_ledger_connected{job="pacelane", instance="a"}', values: 0x60}
      - {series: 'pacelane_config_valid{job="pacelane", instance="a"}', values: 0x60}
      - {series: 'pacelane_config_valid{job="pacelane", instance="b"}', values: 1x60}
      # Two replicas that report one GPU are one alert.
      - {series: 'pacelane_gpu_faulted{job="pacelane", instance="a", host="h", gpu="0"}', values: 1x60}
      - {series: 'pacelane_gpu_faulted{job="pacelane", instance="b", host="h", gpu="0"}', values: 1x60}
      - {series: 'pacelane_gpu_throttled{job="pacelane", host="h", gpu="0"}', values: 1x60}
      - {series: 'pacelane_agent_up{job="pacelane", host="h"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="PacelaneDown"}', value: 1}
          - {labels: '{alertname="PacelaneRequestsFailing"}', value: 1}
          - {labels: '{alertname="PacelaneLaneDown"}', value: 1}
          - {labels: '{alertname="PacelaneFloorsMissed"}', value: 1}
          - {labels: '{alertname="PacelaneStartsMissed"}', value: 1}
          - {labels: '{alertname="PacelaneServingBelowFloor"}', value: 1}
          - {labels: '{alertname="PacelaneQueueRefusing"}', value: 1}
          - {labels: '{alertname="PacelaneLedgerDisconnected"}', value: 1}
          - {labels: '{alertname="PacelaneConfigRejected"}', value: 1}
          - {labels: '{alertname="PacelaneGpuFault"}', value: 1}
          - {labels: '{alertname="PacelaneGpuThrottled"}', value: 1}
          - {labels: '{alertname="PacelaneAgentSilent"}', value: 1}

  - name: sound
    interval: 1m
    input_series:
      - {series: 'up{job="pacelane", instance="a"}', values: 1x60}
      - {series: 'up{job="pacelane", instance="b"}', values: 0x60}
      - {series: 'pacelane_requests_total{job="pacelane", route="chat", code="ok"}', values: 0+80x60}
      - {series: 'pacelane_requests_total{job="pacelane", route="chat", code="lane_failed"}', values: 0+1x60}
      - {series: 'pacelane_requests_total{job="pacelane", route="chat", code="invalid_request"}', values: 0+40x60}
      - {series: 'pacelane_floors_total{job="pacelane", route="chat", lane="a", outcome="kept"}', values: 0+50x60}
      - {series: 'pacelane_floors_total{job="pacelane", route="chat", lane="a", outcome="missed"}', values: 0+1x60}
      - {series: 'pacelane_starts_total{job="pacelane", route="chat", outcome="kept"}', values: 0+50x60}
      - {series: 'pacelane_starts_total{job="pacelane", route="chat", outcome="missed"}', values: 0+1x60}
      # Too few streams to judge by.
      - {series: 'pacelane_floors_total{job="pacelane", route="chat", lane="b", outcome="missed"}', values: 0+1x60}
      - {series: 'pacelane_lane_state{job="pacelane", lane="a", state="drained"}', values: 1x60}
      - {series: 'pacelane_lane_state{job="pacelane", lane="a", state="down"}', values: 0x60}
      - {series: 'pacelane_gpu_throttled{job="pacelane", host="h", gpu="0"}', values: 0x24 1x2 0x32}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: no target at all
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="PacelaneDown"}', value: 1}]
