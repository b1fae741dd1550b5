# For `promtool test rules`. Each alert fires for the instance "bad", and not for "good".
rule_files: [../../docker/prometheus/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="kvlens", instance="bad"}', values: 0x30 }
      - { series: 'up{job="kvlens", instance="good"}', values: 1x26 0x3 }
      - series: 'vllm:request_success_total{job="kvlens", instance="bad", finished_reason="error"}'
        values: 0+1x30
      - series: 'vllm:request_success_total{job="kvlens", instance="bad", finished_reason="stop"}'
        values: 0+9x30
      - series: 'vllm:request_success_total{job="kvlens", instance="good", finished_reason="error"}'
        values: 0+1x30
      - series: 'vllm:request_success_total{job="kvlens", instance="good", finished_reason="stop"}'
        values: 0+999x30
      - { series: 'vllm:num_requests_running{job="kvlens", instance="bad"}', values: 1x30 }
      - { series: 'kvlens_computed_tokens_total{job="kvlens", instance="bad"}', values: 9x30 }
      - { series: 'kvlens_scored_tokens_total{job="kvlens", instance="bad"}', values: 0x30 }
      - { series: 'vllm:prompt_tokens_total{job="kvlens", instance="bad"}', values: 9x30 }
      - { series: 'vllm:num_requests_running{job="kvlens", instance="good"}', values: 1x30 }
      - { series: 'kvlens_computed_tokens_total{job="kvlens", instance="good"}', values: 0+9x30 }
      - { series: 'kvlens_scored_tokens_total{job="kvlens", instance="good"}', values: 0x30 }
      - { series: 'vllm:prompt_tokens_total{job="kvlens", instance="good"}', values: 9x30 }
      - series: 'vllm:request_queue_time_seconds_bucket{job="kvlens", instance="bad", le="10"}'
        values: 0+1x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="kvlens", instance="bad", le="+Inf"}'
        values: 0+1x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="kvlens", instance="good", le="1"}'
        values: 0+1x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="kvlens", instance="good", le="+Inf"}'
        values: 0+1x30
      - { series: 'vllm:num_preemptions_total{job="kvlens", instance="bad"}', values: 0+1x30 }
      - { series: 'vllm:num_preemptions_total{job="kvlens", instance="good"}', values: 0x25 7x4 }
      - { series: 'kvlens_tier_faults_total{job="kvlens", instance="bad", tier="disk"}', values: 0+1x30 }
      - { series: 'kvlens_tier_faults_total{job="kvlens", instance="good", tier="disk"}', values: 0x25 7x4 }
      - { series: 'kvlens_tier_up{job="kvlens", instance="bad", tier="remote"}', values: 0x30 }
      - { series: 'kvlens_tier_up{job="kvlens", instance="good", tier="remote"}', values: 1x26 0x3 }
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="KvlensDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvlensRequestsFail", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvlensStalled", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvlensQueueIsSlow", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvlensPoolIsTooSmall", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvlensTierIsFailing", instance="bad"}', value: 2 }

  # "good" has a low hit rate too, as it always had.
  - interval: 1m
    input_series:
      - series: 'vllm:prefix_cache_queries_total{job="kvlens", instance="bad"}'
        values: 0+1000x160
      - series: 'kvlens_hit_tokens_total{job="kvlens", instance="bad"}'
        values: 0+800x120 96100+100x39
      - series: 'vllm:prefix_cache_queries_total{job="kvlens", instance="good"}'
        values: 0+1000x160
      - series: 'kvlens_hit_tokens_total{job="kvlens", instance="good"}'
        values: 0+100x160
    alert_rule_test:
      - eval_time: 160m
        alertname: KvlensHitRateFell
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: "The hit rate fell to 10%. Has a prompt's start changed?"
