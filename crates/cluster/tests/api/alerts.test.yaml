# For `promtool test rules`. In each test n1 has the fault, and n2 comes close to it.
rule_files: [../../../../charts/bootlace/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="bootlace-agent", node="n1"}', values: 0x10}
      - {series: 'up{job="bootlace-agent", node="n2"}', values: 1x6 0x3}
      - {series: 'up{job="another", node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: BootlaceAgentDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: bootlace-agent, node: n1}
            exp_annotations:
              summary: The agent on n1 does not answer.
              description: While it is away, no pod starts there and Services go stale. See `bootlace status`.

  # Two stages raise one alert, and a node that is stuck is not also called unhealthy.
  - interval: 1m
    input_series:
      - {series: 'bootlace_stage_done{node="n1", stage="api"}', values: 0x15}
      - {series: 'bootlace_stage_done{node="n1", stage="sync"}', values: 0x15}
      - {series: 'bootlace_healthy{node="n1"}', values: 0x15}
      - {series: 'bootlace_stage_done{node="n2", stage="api"}', values: 1x15}
      - {series: 'bootlace_healthy{node="n2"}', values: 0x15}
    alert_rule_test:
      - alertname: BootlaceStageNotDone
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1}
            exp_annotations:
              summary: The agent on n1 is stuck at a start-up stage.
              description: "`bootlace status --node n1` names the cause and the fix."
      - alertname: BootlaceNodeUnhealthy
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: n2}
            exp_annotations:
              summary: The agent on n2 reports a problem, or a peer that pods cannot reach.
              description: "`bootlace status --node n2` names the cause and the fix."

  - interval: 1m
    input_series:
      - {series: 'bootlace_api_failovers_total{node="n1"}', values: 0+1x30}
      - {series: 'bootlace_api_failovers_total{node="n2"}', values: 40x10 41 42 43x17}
    alert_rule_test:
      - alertname: BootlaceApiServerFlapping
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The agent on n1 keeps moving between API servers.
              description: Check the API servers, and this node's way to them.

  - interval: 1m
    input_series:
      - {series: 'bootlace_programming_duration_seconds_bucket{node="n1", le="1.0"}', values: 0+90x20}
      - {series: 'bootlace_programming_duration_seconds_bucket{node="n1", le="10.0"}', values: 0+100x20}
      - {series: 'bootlace_programming_duration_seconds_bucket{node="n1", le="+Inf"}', values: 0+100x20}
      - {series: 'bootlace_programming_duration_seconds_bucket{node="n2", le="1.0"}', values: 0+999x20}
      - {series: 'bootlace_programming_duration_seconds_bucket{node="n2", le="10.0"}', values: 0+1000x20}
      - {series: 'bootlace_programming_duration_seconds_bucket{node="n2", le="+Inf"}', values: 0+1000x20}
    alert_rule_test:
      - alertname: BootlaceProgrammingSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: Changes take over a second to reach the datapath on n1.
              description: Check that the agent is not short of CPU, or held back by a limit.

  - interval: 1m
    input_series:
      - {series: 'bootlace_map_entries{node="n1", map="flows"}', values: 95x20}
      - {series: 'bootlace_map_capacity{node="n1", map="flows"}', values: 100x20}
      - {series: 'bootlace_map_entries{node="n2", map="flows"}', values: 90x20}
      - {series: 'bootlace_map_capacity{node="n2", map="flows"}', values: 100x20}
      - {series: 'bootlace_pod_addresses{node="n1", family="IPv4"}', values: 13x20}
      - {series: 'bootlace_pod_addresses_capacity{node="n1", family="IPv4"}', values: 13x20}
      - {series: 'bootlace_pod_addresses{node="n2", family="IPv4"}', values: 110x20}
      - {series: 'bootlace_pod_addresses_capacity{node="n2", family="IPv4"}', values: 253x20}
    alert_rule_test:
      - alertname: BootlaceMapNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, map: flows}
            exp_annotations:
              summary: The map flows on n1 is 95% full.
              description: Raise its capacity under `bpf` in the chart's values.
      - alertname: BootlacePodAddressesLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, family: IPv4}
            exp_annotations:
              summary: Pods on n1 use 100% of its IPv4 pod CIDR.
              description: Once it is full, no pod starts there. Lower the kubelet's maxPods, or give nodes larger pod CIDRs.
