# A Prometheus rule file. It expects the job `bootlace-agent`, and a `node` label on each target.
groups:
  - name: bootlace
    rules:
      - alert: BootlaceAgentDown
        expr: up{job="bootlace-agent"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} does not answer.
          description: While it is away, no pod starts there and Services go stale. See `bootlace status`.
      - alert: BootlaceStageNotDone
        expr: count without (stage) (bootlace_stage_done == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} is stuck at a start-up stage.
          description: "`bootlace status --node {{ $labels.node }}` names the cause and the fix."
      - alert: BootlaceNodeUnhealthy
        expr: bootlace_healthy == 0 unless ignoring (stage) bootlace_stage_done == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} reports a problem, or a peer that pods cannot reach.
          description: "`bootlace status --node {{ $labels.node }}` names the cause and the fix."
      - alert: BootlaceApiServerFlapping
        expr: increase(bootlace_api_failovers_total[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} keeps moving between API servers.
          description: Check the API servers, and this node's way to them.
      - alert: BootlaceProgrammingSlow
        expr: histogram_quantile(0.99, rate(bootlace_programming_duration_seconds_bucket[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Changes take over a second to reach the datapath on {{ $labels.node }}.
          description: Check that the agent is not short of CPU, or held back by a limit.
      - alert: BootlaceMapNearlyFull
        expr: bootlace_map_entries / bootlace_map_capacity > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The map {{ $labels.map }} on {{ $labels.node }} is {{ $value | humanizePercentage }} full.
          description: Raise its capacity under `bpf` in the chart's values.
      - alert: BootlacePodAddressesLow
        expr: bootlace_pod_addresses / bootlace_pod_addresses_capacity > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} use {{ $value | humanizePercentage }} of its {{ $labels.family }} pod CIDR.
          description: Once it is full, no pod starts there. Lower the kubelet's maxPods, or give nodes larger pod CIDRs.
