groups:
  - name: kube-splice
    rules:
      - alert: KubeSpliceDown
        expr: up{job="kube-splice"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: kube-splice on {{ $labels.instance }} does not answer Prometheus.
          description: If it is not running, that node's Services refuse connections, or beside kube-proxy have no fallback. Read its log.

      - alert: KubeSpliceRuleUpdatesFailing
        expr: rate(kube_splice_rule_failures_total[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: kube-splice on {{ $labels.instance }} can't update the kernel's rules.
          description: New and changed Services don't work on that node, or beside kube-proxy have no fallback. Its log has the kernel's error.

      - alert: KubeSpliceServicePortsUnserved
        expr: kube_splice_unserved_service_ports > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: kube-splice on {{ $labels.instance }} lacks a listener for {{ $value }} Service ports.
          description: Their clients on that node are not served, or beside kube-proxy have no fallback. `kube-splice doctor` there names the Services and the cause.

      - alert: KubeSpliceRulesKeepVanishing
        expr: increase(kube_splice_rule_repairs_total[30m]) > 5
        labels:
          severity: warning
        annotations:
          summary: Something on {{ $labels.instance }} keeps removing kube-splice's rules.
          description: Each time, the Services that it serves fail until the rules are back. Look for a firewall that reloads, or another proxy.

      - alert: KubeSpliceApiErrors
        expr: sum by (instance) (rate(rest_client_requests_total{job="kube-splice", code!~"2.."}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: kube-splice on {{ $labels.instance }} keeps failing to reach the API server.
          description: It goes on with the endpoints that it last saw. Run `kube-splice doctor` there.

      - alert: KubeSpliceStateStale
        expr: kube_splice_state_stale == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: kube-splice on {{ $labels.instance }} has started without the API server, and serves its saved state.
          description: That node knows no Service, endpoint or policy that has changed since. Run `kube-splice doctor` there.

      - alert: KubeSpliceKeeperGone
        expr: kube_splice_keeper_connected == 0 and max_over_time(kube_splice_keeper_connected[1d]) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: kube-splice on {{ $labels.instance }} has lost its keeper.
          description: A crash or a restart would reset the node's connections. Look at the keeper's pod or unit there.

      - alert: KubeSpliceFilesRunningOut
        expr: kube_splice_files_used / kube_splice_files_limit > 0.7
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: kube-splice on {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its files.
          description: Find the Service that holds them with `kube-splice top`, or raise the open-file limit.

      # `increase` misses the events that a series is born with, as in a new Service or among thousands. So the whole
      # value counts if the series is new, or if the node was scraped without it, as it is after a restart. That scrape
      # must be from after the first sync, by when a keeper has brought the old counts back.
      - alert: KubeSpliceShedding
        expr: |
          sum by (instance, namespace, service) (
            kube_splice_refused_connections_total{reason="overload"}
              unless last_over_time(kube_splice_refused_connections_total{reason="overload"}[1h] offset 5m)
            or kube_splice_refused_connections_total{reason="overload"}
              unless kube_splice_refused_connections_total{reason="overload"} offset 5m
              and on (job, instance) kubeproxy_sync_proxy_rules_last_timestamp_seconds offset 5m
            or increase(kube_splice_refused_connections_total{reason="overload"}[5m])
          ) > 0
          or sum by (instance, namespace, service) (
            kube_splice_dropped_datagrams_total{reason="overload"}
              unless last_over_time(kube_splice_dropped_datagrams_total{reason="overload"}[1h] offset 5m)
            or kube_splice_dropped_datagrams_total{reason="overload"}
              unless kube_splice_dropped_datagrams_total{reason="overload"} offset 5m
              and on (job, instance) kubeproxy_sync_proxy_rules_last_timestamp_seconds offset 5m
            or increase(kube_splice_dropped_datagrams_total{reason="overload"}[5m])
          ) > 0
        labels:
          severity: critical
        annotations:
          summary: kube-splice on {{ $labels.instance }} turns away clients of {{ $labels.namespace }}/{{ $labels.service }}.
          description: The Service has used up its quota of file descriptors. Look for leaked connections, or raise the open-file limit.

      # This is for a burst that is over before the next two alerts fire. Births count as in KubeSpliceShedding.
      - alert: KubeSpliceErrorBurst
        expr: |
          sum by (namespace, service, port, protocol) (
            kube_splice_refused_connections_total{reason="dial_failed"}
              unless last_over_time(kube_splice_refused_connections_total{reason="dial_failed"}[1h] offset 5m)
            or kube_splice_refused_connections_total{reason="dial_failed"}
              unless kube_splice_refused_connections_total{reason="dial_failed"} offset 5m
              and on (job, instance) kubeproxy_sync_proxy_rules_last_timestamp_seconds offset 5m
            or increase(kube_splice_refused_connections_total{reason="dial_failed"}[5m])
          ) >= 10
          or sum by (namespace, service, port, protocol) (
            kube_splice_dropped_datagrams_total{reason="send_failed"}
              unless last_over_time(kube_splice_dropped_datagrams_total{reason="send_failed"}[1h] offset 5m)
            or kube_splice_dropped_datagrams_total{reason="send_failed"}
              unless kube_splice_dropped_datagrams_total{reason="send_failed"} offset 5m
              and on (job, instance) kubeproxy_sync_proxy_rules_last_timestamp_seconds offset 5m
            or increase(kube_splice_dropped_datagrams_total{reason="send_failed"}[5m])
          ) >= 10
        labels:
          severity: info
        annotations:
          summary: Connections or datagrams to {{ $labels.namespace }}/{{ $labels.service }} port {{ $labels.port }} have reached no endpoint in the last 5 minutes.
          description: The log of kube-splice names the endpoints that failed, their pods and the cause.

      - alert: KubeSpliceBackendsFailing
        expr: |
          sum by (namespace, service, port, protocol) (rate(kube_splice_dial_errors_total[5m])) > 0
          unless on (namespace, service, port, protocol) rate(kube_splice_refused_connections_total{reason="dial_failed"}[5m]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: An endpoint of {{ $labels.namespace }}/{{ $labels.service }} port {{ $labels.port }} is ready but does not answer.
          description: Clients are sent to other endpoints. `kube-splice explain {{ $labels.namespace }}/{{ $labels.service }}` names it.

      - alert: KubeSpliceServiceUnreachable
        expr: sum by (namespace, service, port) (rate(kube_splice_refused_connections_total{reason="dial_failed"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Clients of {{ $labels.namespace }}/{{ $labels.service }} port {{ $labels.port }} are reset because no endpoint answers.
          description: Run `kube-splice explain {{ $labels.namespace }}/{{ $labels.service }}`.

      # Births count as in KubeSpliceShedding. The counter then rests for as long as the traffic is held, ten minutes at
      # first and twice as long each time: hence the last part. The gauge is the whole node's, so a port counts there
      # only while it has clients that we serve.
      - alert: KubeSpliceFallingBack
        expr: |
          sum by (instance, namespace, service, port, protocol) (
            kube_splice_fallbacks_total > 0 unless last_over_time(kube_splice_fallbacks_total[1h] offset 15m)
            or kube_splice_fallbacks_total > 0 unless kube_splice_fallbacks_total offset 15m
              and on (job, instance) kubeproxy_sync_proxy_rules_last_timestamp_seconds offset 15m
            or increase(kube_splice_fallbacks_total[15m]) > 0
            or max_over_time(kube_splice_fallbacks_total[1d]) > 0
              and (increase(kube_splice_connections_total[1h]) > 0 or kube_splice_active_connections > 0)
              and on (instance) max_over_time(kube_splice_active_fallbacks[15m]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} port {{ $labels.port }} fails through kube-proxy on {{ $labels.instance }}."
          description: kube-splice serves those clients meanwhile. `kubectl -n {{ $labels.namespace }} describe service {{ $labels.service }}` and its log name the likely cause.

      # Services that are scaled to zero for good are common, so only one that had endpoints lately counts.
      - alert: KubeSpliceServiceLostEndpoints
        expr: |
          max by (namespace, service, port) (kube_splice_ready_endpoints) == 0
          and max by (namespace, service, port) (max_over_time(kube_splice_ready_endpoints[1h])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} port {{ $labels.port }} has no ready endpoint left."
          description: Its clients are refused. Look at the Service's pods.
