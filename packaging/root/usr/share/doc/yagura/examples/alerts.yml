# Example rules for Prometheus. Also alert on `up == 0` for the daemon: split VMs stall without it.
groups:
  - name: yagura
    rules:
      - alert: YaguraPagingStalled
        expr: yagura_paging_stalled == 1
        for: 15s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.vm }} waits for a page that no store gives"
      - alert: YaguraPagingSlow
        expr: histogram_quantile(0.99, rate(yagura_page_in_seconds_bucket[5m])) > 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} takes over 20 ms for 1% of its page-ins"
      - alert: YaguraSingleCopy
        expr: yagura_paging_short_bytes > 0 or (yagura_paging_replicas == 1 and yagura_paging_remote_bytes > 0)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} has pages with a single copy, or fewer than it should have"
      - alert: YaguraPagesUnreadable
        expr: yagura_paging_unreadable_bytes > 0
        for: 0s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.vm }} has pages of which no copy can be read"
      - alert: YaguraProxyDead
        expr: yagura_proxy_connected == 0 and yagura_vm_running == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} runs, and its proxy does not answer"
      - alert: YaguraFinding
        expr: increase(yagura_watch_findings_total[15m]) > 0
        for: 0s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.vm }} has a new finding. See yagura watch status"
      - alert: YaguraNotCovered
        expr: yagura_tool_covered == 0 and on (instance, vm) yagura_vm_running == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} runs without {{ $labels.tool }}"
      - alert: YaguraEventsLost
        expr: increase(yagura_tool_lost_events_total[15m]) > 0 or increase(yagura_tool_dropped_lines_total[15m]) > 0
        for: 0s
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vm }} has lost events of {{ $labels.tool }}"
