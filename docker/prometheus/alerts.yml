# vLLM exports the same names, so every rule selects the job.
groups:
  - name: kvlens
    rules:
      - alert: KvlensDown
        expr: up{job="kvlens"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer: it has stopped, or is still loading."

      - alert: KvlensRequestsFail
        expr: |
          sum by (instance) (rate(vllm:request_success_total{job="kvlens", finished_reason="error"}[5m]))
            / sum by (instance) (rate(vllm:request_success_total{job="kvlens"}[5m])) > 0.01
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of sequences end in an error. Read the log."

      - alert: KvlensStalled
        expr: |
          sum by (instance) (vllm:num_requests_running{job="kvlens"}) > 0
            and sum by (instance) (
              rate(kvlens_computed_tokens_total{job="kvlens"}[2m])
                + rate(kvlens_scored_tokens_total{job="kvlens"}[2m])
                + rate(vllm:prompt_tokens_total{job="kvlens"}[2m])
            ) == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has running requests, and computes nothing. Restart it."

      - alert: KvlensQueueIsSlow
        expr: |
          histogram_quantile(0.95, sum by (instance, le) (
            rate(vllm:request_queue_time_seconds_bucket{job="kvlens"}[5m])
          )) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in 20 waits {{ $value | humanizeDuration }} or more to start."

      - alert: KvlensPoolIsTooSmall
        expr: sum by (instance) (rate(vllm:num_preemptions_total{job="kvlens"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Sequences keep being preempted. Raise --cache-memory, or lower --max-num-seqs."

      - alert: KvlensTierIsFailing
        expr: |
          sum by (instance, tier) (rate(kvlens_tier_faults_total{job="kvlens"}[5m])) > 0
            or max by (instance, tier) (kvlens_tier_up{job="kvlens"}) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.tier }} tier keeps failing, so prompts are computed instead. Read the log."

      # Against the server's own past, since a good hit rate depends on the traffic.
      - alert: KvlensHitRateFell
        expr: |
          sum by (instance) (rate(kvlens_hit_tokens_total{job="kvlens"}[15m]))
            / sum by (instance) (rate(vllm:prefix_cache_queries_total{job="kvlens"}[15m]))
          < 0.5 * (
            sum by (instance) (rate(kvlens_hit_tokens_total{job="kvlens"}[6h] offset 1h))
              / sum by (instance) (rate(vllm:prefix_cache_queries_total{job="kvlens"}[6h] offset 1h))
            > 0.2
          )
          and sum by (instance) (rate(vllm:prefix_cache_queries_total{job="kvlens"}[15m])) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The hit rate fell to {{ $value | humanizePercentage }}. Has a prompt's start changed?"
