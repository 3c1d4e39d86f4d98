# Example rules for Prometheus. Also alert on `up == 0` for the daemon: split VMs stall without it.
groups:
  - name: yagura
    rules:
      - alert: YaguraPagingStalled
        expr: yagura_paging_stalled == 1
        for: 15s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.vm }} is stalled on a memory page that cannot be fetched. See yagura vm show"
      - alert: YaguraPagingSlow
        expr: histogram_quantile(0.99, rate(yagura_page_in_seconds_bucket[5m])) > 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} has a 99th-percentile page-in latency above 20 ms"
      - alert: YaguraSingleCopy
        expr: yagura_paging_short_bytes > 0 or (yagura_paging_replicas == 1 and yagura_paging_remote_bytes > 0)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} has stored pages with only one replica, or fewer replicas than configured"
      - alert: YaguraPagesUnreadable
        expr: yagura_paging_unreadable_bytes > 0
        for: 0s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.vm }} has stored pages with no readable replica"
      - alert: YaguraProxyDead
        expr: yagura_proxy_connected == 0 and yagura_vm_running == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} is running, but its guest proxy is not responding"
      - alert: YaguraFinding
        expr: increase(yagura_watch_findings_total[15m]) > 0
        for: 0s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.vm }} has a new kernel anomaly. See yagura watch status"
      - alert: YaguraNotCovered
        expr: yagura_tool_covered == 0 and on (instance, vm) yagura_vm_running == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} is running without the standing tool {{ $labels.tool }} attached"
      - alert: YaguraEventsLost
        expr: increase(yagura_tool_lost_events_total[15m]) > 0 or increase(yagura_tool_dropped_lines_total[15m]) > 0
        for: 0s
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} has lost events from the standing tool {{ $labels.tool }}"
