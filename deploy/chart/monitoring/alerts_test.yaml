# promtool test rules alerts_test.yaml
# Each case lists all the alerts that fire, so it also shows that the others stay quiet.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a restart is no outage
    interval: 1m
    input_series:
      - series: 'up{job="kube-splice", instance="a"}'
        values: 1 0x10
      - series: 'up{job="kube-splice", instance="b"}'
        values: 1 0 0 1x10
      - series: 'up{job="other", instance="a"}'
        values: 0x10
    promql_expr_test:
      - eval_time: 4m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 8m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceDown", severity="critical", job="kube-splice", instance="a"}'
            value: 1

  - name: one failed rule update is no alert
    interval: 1m
    input_series:
      - series: 'kube_splice_rule_failures_total{instance="a"}'
        values: 0+2x10
      - series: 'kube_splice_rule_failures_total{instance="b"}'
        values: 0 1x10
    promql_expr_test:
      - eval_time: 8m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceRuleUpdatesFailing", severity="critical", instance="a"}'
            value: 1

  - name: one firewall reload is no alert
    interval: 1m
    input_series:
      - series: 'kube_splice_rule_repairs_total{instance="a"}'
        values: 0+1x10
      - series: 'kube_splice_rule_repairs_total{instance="b"}'
        values: 0 1x10
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceRulesKeepVanishing", severity="warning", instance="a"}'
            value: 1

  - name: a saved state that is soon replaced is no alert
    interval: 1m
    input_series:
      - series: 'kube_splice_state_stale{instance="a"}'
        values: 0 1x10
      - series: 'kube_splice_state_stale{instance="b"}'
        values: 0x4 1 1 1 1 0x3
    promql_expr_test:
      - eval_time: 8m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceStateStale", severity="warning", instance="a"}'
            value: 1

  - name: a listener that comes late is no alert
    interval: 1m
    input_series:
      - series: 'kube_splice_unserved_service_ports{instance="a"}'
        values: 0 40x10
      - series: 'kube_splice_unserved_service_ports{instance="b"}'
        values: 0x6 1 1 0x2
    promql_expr_test:
      - eval_time: 8m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceServicePortsUnserved", severity="critical", instance="a"}'
            value: 1

  - name: only our own lasting API errors count
    interval: 1m
    input_series:
      - series: 'rest_client_requests_total{job="kube-splice", instance="a", code="403"}'
        values: 0+2x20
      - series: 'rest_client_requests_total{job="kube-splice", instance="b", code="200"}'
        values: 0+2x20
      - series: 'rest_client_requests_total{job="kube-splice", instance="b", code="503"}'
        values: 0 5x20
      - series: 'rest_client_requests_total{job="kubelet", instance="c", code="403"}'
        values: 0+2x20
    promql_expr_test:
      - eval_time: 20m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceApiErrors", severity="warning", instance="a"}'
            value: 1

  - name: a keeper that stays away is reported, but not a restart of one, nor a node that never had one
    interval: 1m
    input_series:
      - series: 'kube_splice_keeper_connected{instance="a"}'
        values: 1 0x10
      - series: 'kube_splice_keeper_connected{instance="b"}'
        values: 1x5 0x5
      - series: 'kube_splice_keeper_connected{instance="c"}'
        values: 0x11
    promql_expr_test:
      - eval_time: 8m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceKeeperGone", severity="warning", instance="a"}'
            value: 1

  - name: file descriptors are reported before one Service reaches its quota of three quarters
    interval: 1m
    input_series:
      - series: 'kube_splice_files_used{instance="a"}'
        values: 720x10
      - series: 'kube_splice_files_used{instance="b"}'
        values: 600x10
      - series: 'kube_splice_files_limit{instance="a"}'
        values: 1000x10
      - series: 'kube_splice_files_limit{instance="b"}'
        values: 1000x10
    promql_expr_test:
      - eval_time: 6m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFilesRunningOut", severity="warning", instance="a"}'
            value: 1

  - name: the first burst of shedding is seen, and so is a later one
    interval: 1m
    input_series:
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="web", port="http", reason="overload"}'
        values: _ _ 40x17 50x5
      - series: 'kube_splice_dropped_datagrams_total{instance="b", namespace="shop", service="web", port="http", reason="overload"}'
        values: _ _ 40x17 50x5
      - series: 'kube_splice_refused_connections_total{instance="c", namespace="shop", service="web", port="http", reason="not_allowed"}'
        values: 0+9x25
    promql_expr_test:
      - eval_time: 3m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceShedding", severity="critical", instance="a", namespace="shop", service="web"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceShedding", severity="critical", instance="b", namespace="shop", service="web"}'
            value: 1
      - eval_time: 15m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 21m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceShedding", severity="critical", instance="a", namespace="shop", service="web"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceShedding", severity="critical", instance="b", namespace="shop", service="web"}'
            value: 1

  - name: one burst of errors is seen, whether its series starts at 0 or is born with it
    interval: 1m
    input_series:
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="a"}'
        values: 1x30
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="zero", port="http", protocol="TCP", reason="dial_failed"}'
        values: 0x9 40x20
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="born", port="http", protocol="TCP", reason="dial_failed"}'
        values: _x10 40x20
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="few", port="http", protocol="TCP", reason="dial_failed"}'
        values: 0x9 3x20
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="quiet", port="http", protocol="TCP", reason="dial_failed"}'
        values: 0x30
      - series: 'kube_splice_dropped_datagrams_total{instance="a", namespace="shop", service="born", port="http", protocol="UDP", reason="send_failed"}'
        values: _x10 40x20
    promql_expr_test:
      - eval_time: 9m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 10m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="zero", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="born", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="born", port="http", protocol="UDP"}'
            value: 1
      - eval_time: 13m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="zero", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="born", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="born", port="http", protocol="UDP"}'
            value: 1
      - eval_time: 16m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []

  - name: a series that went with a restart is seen when it is born again, but a gap in the scrapes is no birth
    interval: 1m
    input_series:
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="a"}'
        values: 1x60
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP", reason="dial_failed"}'
        values: 40x19 stale _x19 40x20
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP", reason="overload"}'
        values: 40x19 stale _x19 40x20
      - series: 'kube_splice_fallbacks_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 1x19 stale _x19 1x20
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="b"}'
        values: 1x19 stale _x19 1x20
      - series: 'kube_splice_refused_connections_total{instance="b", namespace="shop", service="db", port="http", protocol="TCP", reason="dial_failed"}'
        values: 40x19 stale _x19 40x20
      - series: 'kube_splice_refused_connections_total{instance="b", namespace="shop", service="db", port="http", protocol="TCP", reason="overload"}'
        values: 40x19 stale _x19 40x20
      - series: 'kube_splice_fallbacks_total{instance="b", namespace="shop", service="db", port="http", protocol="TCP"}'
        values: 1x19 stale _x19 1x20
    promql_expr_test:
      - eval_time: 39m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 41m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceErrorBurst", severity="info", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceShedding", severity="critical", instance="a", namespace="shop", service="web"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 58m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []

  - name: counts that a keeper brings back after a scrape of the starting proxy are no birth
    interval: 1m
    input_series:
      - series: 'kube_splice_build_info{instance="a"}'
        values: 1x90
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="a"}'
        values: 1x69 stale 1x19
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP", reason="overload"}'
        values: 15x69 stale 15x19
    promql_expr_test:
      - eval_time: 75m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []

  - name: series that stay at 0 are no alert, also while another Service falls back
    interval: 1m
    input_series:
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="a"}'
        values: 1x30
      - series: 'kube_splice_refused_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP", reason="overload"}'
        values: _ _ 0x28
      - series: 'kube_splice_fallbacks_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: _ _ 0x28
      - series: 'kube_splice_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 0+5x30
      - series: 'kube_splice_active_fallbacks{instance="a"}'
        values: 1x30
    promql_expr_test:
      - eval_time: 3m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 25m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []

  - name: one bad endpoint is told from a Service that fails
    interval: 1m
    input_series:
      - series: 'kube_splice_dial_errors_total{namespace="shop", service="web", port="http", protocol="TCP", reason="refused"}'
        values: 0+6x20
      - series: 'kube_splice_dial_errors_total{namespace="shop", service="db", port="sql", protocol="TCP", reason="timeout"}'
        values: 0+6x20
      - series: 'kube_splice_refused_connections_total{namespace="shop", service="db", port="sql", protocol="TCP", reason="dial_failed"}'
        values: 0+1x20
    promql_expr_test:
      - eval_time: 3m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 20m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceBackendsFailing", severity="info", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceServiceUnreachable", severity="warning", namespace="shop", service="db", port="sql"}'
            value: 1

  - name: a Service that never had endpoints is no alert
    interval: 1m
    input_series:
      - series: 'kube_splice_ready_endpoints{namespace="shop", service="web", port="http"}'
        values: 2 2 0x70
      - series: 'kube_splice_ready_endpoints{namespace="shop", service="idle", port="http"}'
        values: 0x70
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceServiceLostEndpoints", severity="warning", namespace="shop", service="web", port="http"}'
            value: 1
      - eval_time: 70m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
    alert_rule_test:
      - eval_time: 10m
        alertname: KubeSpliceServiceLostEndpoints
        exp_alerts:
          - exp_labels: { severity: warning, namespace: shop, service: web, port: http }
            exp_annotations:
              summary: shop/web port http has no ready endpoint left.
              description: Its clients are refused. Look at the Service's pods.

  - name: the first fallback is seen, and so is a later one
    interval: 1m
    input_series:
      - series: 'kube_splice_fallbacks_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: _ _ 1x37 2x20
    promql_expr_test:
      - eval_time: 1m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 2m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 30m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 41m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 60m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
    alert_rule_test:
      - eval_time: 2m
        alertname: KubeSpliceFallingBack
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, namespace: shop, service: web, port: http, protocol: TCP }
            exp_annotations:
              summary: shop/web port http fails through kube-proxy on a.
              description: kube-splice serves those clients meanwhile. `kubectl -n shop describe service web` and its log name the likely cause.

  - name: a fallback is reported for as long as it is held, also between two holds and after a restart
    interval: 1m
    input_series:
      - series: 'kube_splice_fallbacks_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 1x99 stale
      - series: 'kube_splice_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 0+5x200
      - series: 'kube_splice_active_fallbacks{instance="a"}'
        values: 1x79 0x4 1x64 0x50
      - series: 'kube_splice_active_fallbacks{instance="b"}'
        values: 1x200
    promql_expr_test:
      - eval_time: 70m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 84m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 140m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 170m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []

  - name: another Service's fallback does not keep a mended one firing
    interval: 1m
    input_series:
      - series: 'kube_splice_fallbacks_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 1x120
      - series: 'kube_splice_connections_total{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 0+5x10 50x110
      - series: 'kube_splice_active_connections{instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
        values: 1x10 0x110
      - series: 'kube_splice_fallbacks_total{instance="a", namespace="shop", service="db", port="http", protocol="TCP"}'
        values: 1x120
      - series: 'kube_splice_connections_total{instance="a", namespace="shop", service="db", port="http", protocol="TCP"}'
        values: 1x120
      - series: 'kube_splice_active_connections{instance="a", namespace="shop", service="db", port="http", protocol="TCP"}'
        values: 1x120
      - series: 'kube_splice_connections_total{instance="a", namespace="shop", service="always", port="http", protocol="TCP"}'
        values: 0+5x120
      - series: 'kube_splice_active_fallbacks{instance="a"}'
        values: 2x10 1x110
    promql_expr_test:
      - eval_time: 5m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="web", port="http", protocol="TCP"}'
            value: 1
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="db", port="http", protocol="TCP"}'
            value: 1
      - eval_time: 100m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - labels: 'ALERTS{alertstate="firing", alertname="KubeSpliceFallingBack", severity="warning", instance="a", namespace="shop", service="db", port="http", protocol="TCP"}'
            value: 1
