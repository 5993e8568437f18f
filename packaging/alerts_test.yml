# promtool test rules packaging/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'safe_ipam_findings{instance="a", code="gateway-swallowed", severity="error", network="lab"}', values: 1x20}
      - {series: 'safe_ipam_findings{instance="a", code="pool-nearly-full", severity="warning"}', values: 1x20}
      - {series: 'safe_ipam_findings{instance="a", code="hint-shadowed", severity="note", network="app"}', values: 1x20}
      - {series: 'safe_ipam_findings{instance="upgraded", code="plugin-off", severity="error"}', values: _ 1 stale}
      - {series: 'safe_ipam_findings{instance="driver-only", code="unprotected", severity="warning"}', values: 1x20}
      - {series: 'safe_ipam_protected{instance="driver-only"}', values: 0x20}
      - {series: 'safe_ipam_protected{instance="lapsed"}', values: 1x2 0x18}
      - {series: 'safe_ipam_protected{instance="upgraded"}', values: 1x13 0x2 1x3}
      - {series: 'safe_ipam_up{instance="upgraded"}', values: 1 0 1x18}
      - {series: 'safe_ipam_up{instance="b"}', values: 0x20}
      - {series: 'up{instance="c", job="safe-ipam"}', values: 0x20}
      - {series: 'up{instance="d", job="other"}', values: 0x20}
      - {series: 'safe_ipam_engine_up{instance="e"}', values: 0x20}
      - {series: 'safe_ipam_last_audit_timestamp_seconds{instance="f"}', values: -15000x20}
      - {series: 'safe_ipam_last_audit_timestamp_seconds{instance="a"}', values: 0+60x20}
      - {series: 'safe_ipam_network_addresses{instance="a", network="full", state="free"}', values: 25x20}
      - {series: 'safe_ipam_network_addresses{instance="a", network="full", state="used"}', values: 229x20}
      - {series: 'safe_ipam_network_addresses{instance="a", network="roomy", state="free"}', values: 26x20}
      - {series: 'safe_ipam_network_addresses{instance="a", network="roomy", state="used"}', values: 228x20}
    promql_expr_test:
      - expr: count by (alertname, instance, network) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="SafeIPAMError", instance="a", network="lab"}', value: 1}
          - {labels: '{alertname="SafeIPAMWarning", instance="a"}', value: 1}
          - {labels: '{alertname="SafeIPAMDriverDown", instance="b"}', value: 1}
      - expr: count by (alertname, instance, network) (ALERTS{alertstate="firing", alertname=~".*(Down|Full|Unprotected)"})
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="SafeIPAMDriverDown", instance="b"}', value: 1}
          - {labels: '{alertname="SafeIPAMUnprotected", instance="lapsed"}', value: 1}
          - {labels: '{alertname="SafeIPAMAgentDown", instance="c"}', value: 1}
          - {labels: '{alertname="SafeIPAMAgentDown", instance="e"}', value: 1}
          - {labels: '{alertname="SafeIPAMAgentDown", instance="f"}', value: 1}
          - {labels: '{alertname="SafeIPAMNetworkNearlyFull", instance="a", network="full"}', value: 1}
    alert_rule_test:
      - alertname: SafeIPAMError
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, code: gateway-swallowed, severity: critical, network: lab}
            exp_annotations:
              summary: gateway-swallowed on a, network lab
              description: Run 'safe-ipam doctor' on that host. It prints the fix.
