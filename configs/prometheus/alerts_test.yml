# promtool test rules alerts_test.yml
# In each case instance `bad` has the fault, and any other instance comes close without having it.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a gateway that stays down, and one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="seatgate", instance="bad"}', values: 1 0x9}
      - {series: 'up{job="seatgate", instance="restarts"}', values: 1 1 0 0 0 1x5}
      - {series: 'up{job="other", instance="other"}', values: 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, replica) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: [{labels: '{alertname="SeatgateDown", instance="bad"}', value: 1}]

  - name: no gateway at all
    interval: 1m
    input_series:
      - {series: 'up{job="other", instance="other"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="SeatgateMissing"}', value: 1}]}

  - name: one replica down, then both, with one alert at a time
    interval: 1m
    input_series:
      - &up {series: 'up{job="seatgate", instance="bad"}', values: 1x30}
      - {series: 'seatgate_replica_healthy{instance="bad", replica="a"}', values: 0x20}
      - {series: 'seatgate_replica_healthy{instance="bad", replica="b"}', values: 1x9 0x10}
      - {series: 'seatgate_replica_healthy{instance="fine", replica="a"}', values: 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="SeatgateReplicaDown", instance="bad", replica="a"}', value: 1}]
      - expr: *firing
        eval_time: 11m
        exp_samples: [{labels: '{alertname="SeatgateNoReplica", instance="bad"}', value: 1}]

  - name: a replica that keeps dropping out, one that restarts, and one that is removed
    interval: 30s
    input_series:
      - {series: 'up{job="seatgate", instance="bad"}', values: 1x30}
      - {series: 'seatgate_replica_healthy{instance="bad", replica="a"}', values: 0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1 0 0}
      - {series: 'seatgate_replica_healthy{instance="bad", replica="b"}', values: 1x20}
      - {series: 'seatgate_replica_healthy{instance="bad", replica="restarts"}', values: 1x7 0x5 1x6}
      - {series: 'seatgate_replica_healthy{instance="bad", replica="removed"}', values: 0x14 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="SeatgateReplicaDown", instance="bad", replica="a"}', value: 1}]

  - name: a replica that keeps failing calls, and one that failed many at one restart
    interval: 1m
    input_series:
      - *up
      - {series: 'seatgate_replica_failed_calls_total{instance="bad", replica="a"}', values: 0+1x20}
      - {series: 'seatgate_replica_failed_calls_total{instance="bad", replica="b"}', values: 0 16x19}
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: [{labels: '{alertname="SeatgateReplicaFailing", instance="bad", replica="a"}', value: 1}]

  - name: an upgrade that is left half done
    interval: 1m
    input_series:
      - {series: 'up{job="seatgate", instance="bad"}', values: 1x70}
      - {series: 'seatgate_replica_info{instance="bad", replica="a", revision="old"}', values: 1x70}
      - {series: 'seatgate_replica_info{instance="bad", replica="b", revision="new"}', values: 1x70}
      - {series: 'seatgate_replica_info{instance="fine", replica="a", revision="new"}', values: 1x70}
      - {series: 'seatgate_replica_info{instance="fine", replica="b", revision="new"}', values: 1x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - expr: *firing
        eval_time: 60m
        exp_samples: [{labels: '{alertname="SeatgateMixedRevisions", instance="bad"}', value: 1}]

  - name: usage that stays unsaved
    interval: 1m
    input_series:
      - *up
      - {series: 'seatgate_usage_file_ok{instance="bad"}', values: 1 0x5}
      - {series: 'seatgate_usage_file_ok{instance="repaired"}', values: 1 0 1x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="SeatgateUsageNotSaved", instance="bad"}', value: 1}]

  - name: one withheld answer and one dropped line fire, and clear; a restart does not
    interval: 1m
    input_series:
      - *up
      - {series: 'seatgate_withheld_answers_total{instance="bad"}', values: 0 0 1x28}
      - {series: 'seatgate_dropped_log_lines_total{instance="bad"}', values: 0 0 1x28}
      - {series: 'seatgate_withheld_answers_total{instance="restarts"}', values: 7 7 0x28}
      - {series: 'seatgate_dropped_log_lines_total{instance="restarts"}', values: 7 7 0x28}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="SeatgateAnswersWithheld", instance="bad"}', value: 1}
          - {labels: '{alertname="SeatgateLogLinesDropped", instance="bad"}', value: 1}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: a failed audit fires at once, a broken key file when it stays broken
    interval: 1m
    input_series:
      - *up
      - {series: 'seatgate_audit_trusted{instance="bad"}', values: 1 0x5}
      - {series: 'seatgate_audit_trusted{instance="fine"}', values: 1x6}
      - {series: 'seatgate_key_file_ok{instance="bad"}', values: 1 0x5}
      - {series: 'seatgate_key_file_ok{instance="repaired"}', values: 1 0 1x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: [{labels: '{alertname="SeatgateAuditFailed", instance="bad"}', value: 1}]
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="SeatgateAuditFailed", instance="bad"}', value: 1}
          - {labels: '{alertname="SeatgateKeyFileBroken", instance="bad"}', value: 1}

  - name: a standing queue, and one that empties between waves
    interval: 30s
    input_series:
      - {series: 'up{job="seatgate", instance="bad"}', values: 1x30}
      - {series: 'seatgate_queued_requests{instance="bad"}', values: 3x30}
      - {series: 'seatgate_queued_requests{instance="waves"}', values: 90x8 0 90x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples: [{labels: '{alertname="SeatgateQueueSustained", instance="bad"}', value: 1}]

  - name: failures and timeouts add up; refusals, callers' timeouts and idleness do not count
    interval: 1m
    input_series:
      - *up
      - {series: 'seatgate_request_duration_seconds_count{instance="bad"}', values: 0+92x15}
      - {series: 'seatgate_unanswered_requests_total{instance="bad", outcome="failed", reason="upstream_error"}', values: 0+4x15}
      - {series: 'seatgate_unanswered_requests_total{instance="bad", outcome="timed_out", reason="queue_timeout"}', values: 0+4x15}
      - {series: 'seatgate_unanswered_requests_total{instance="bad", outcome="refused", reason="request_quota"}', values: 0+900x15}
      - {series: 'seatgate_request_duration_seconds_count{instance="fine"}', values: 0+96x15}
      - {series: 'seatgate_unanswered_requests_total{instance="fine", outcome="failed", reason="upstream_error"}', values: 0+4x15}
      - {series: 'seatgate_unanswered_requests_total{instance="fine", outcome="timed_out", reason="slow_sender"}', values: 0+50x15}
      - {series: 'seatgate_unanswered_requests_total{instance="fine", outcome="timed_out", reason="deadline_exceeded"}', values: 0+50x15}
      - {series: 'seatgate_request_duration_seconds_count{instance="idle"}', values: 0x15}
      - {series: 'seatgate_unanswered_requests_total{instance="idle", outcome="failed", reason="upstream_error"}', values: 0x15}
    alert_rule_test:
      - {alertname: SeatgateFailureShareHigh, eval_time: 4m, exp_alerts: []}
      - alertname: SeatgateFailureShareHigh
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: 8% of the requests to bad fail or time out.
              remedy: Look up the reasons on /ui. For queue_timeout add a GPU; for upstream and tokenizer errors read the logs of the shim and vLLM.
