# Prometheus alert rules for safe-ipam. Scrape the agent as the job "safe-ipam".
groups:
  - name: safe-ipam
    rules:
      - alert: SafeIPAMError
        expr: safe_ipam_findings{severity="error", code!="plugin-off"} > 0
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.code }} on {{ $labels.instance }}{{ with $labels.network }}, network {{ . }}{{ end }}'
          description: Run 'safe-ipam doctor' on that host. It prints the fix.
      - alert: SafeIPAMWarning
        expr: safe_ipam_findings{severity="warning", code!="unprotected"} > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.code }} on {{ $labels.instance }}{{ with $labels.network }}, network {{ . }}{{ end }}'
          description: Run 'safe-ipam doctor' on that host. It prints the fix.
      # A host that has only ever had the driver is left alone. Where every host must be protected, delete from "and" on.
      - alert: SafeIPAMUnprotected
        expr: safe_ipam_protected == 0 and max_over_time(safe_ipam_protected[7d]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} is no longer protected'
          description: A new network could cut off a range that is in use. Run 'safe-ipam doctor' on that host. It prints the fix.
      # An upgrade stops the driver for seconds, so this waits, and stands for plugin-off.
      - alert: SafeIPAMDriverDown
        expr: safe_ipam_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The driver on {{ $labels.instance }} does not answer
          description: No container can start on its networks. Run 'safe-ipam doctor' on that host.
      - alert: SafeIPAMAgentDown
        expr: up{job="safe-ipam"} == 0 or safe_ipam_engine_up == 0 or time() - safe_ipam_last_audit_timestamp_seconds > 4 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nothing on {{ $labels.instance }} is healed or reported
          description: The agent is off, or cannot read Docker. See Docker's log, or run 'safe-ipam install'.
      - alert: SafeIPAMNetworkNearlyFull
        expr: safe_ipam_network_addresses{state="free"} * 9 < ignoring (state) safe_ipam_network_addresses{state="used"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Network {{ $labels.network }} on {{ $labels.instance }} has under a tenth of its addresses left
          description: Stop some containers, or create the network again with a larger subnet.
