# Prometheus alert rules, for a scrape job named `collector`. docs/operations.md says what to do.
groups:
  - name: collector
    rules:
      - alert: CollectorDown
        expr: up{job="collector"} == 0 or collector_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Actors cannot publish to {{ $labels.instance }}."

      - alert: CollectorHoldsActorsBack
        expr: max_over_time(collector_links_held_back[1m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Actors wait for room in the spool of {{ $labels.instance }}."

      # One actor alone is held back at a half, and best-effort sinks stop at three eighths.
      - alert: CollectorSpoolFilling
        expr: collector_spool_pending_bytes / collector_spool_limit_bytes > 0.4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The spool of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."

      - alert: CollectorSinkDown
        expr: collector_sink_up == 0 and collector_sink_backlog > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} takes nothing; `collector status` says why."

      - alert: CollectorSinkBehind
        expr: collector_sink_oldest_age_seconds > 600 and collector_sink_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} is {{ $value | humanizeDuration }} behind."

      - alert: CollectorLearnerFillsSpool
        expr: collector_sink_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The learner of {{ $labels.sink }} holds its acks, and actors wait for it."

      # Every collector on a stream reports its feeds. Allow more than the time between two commits,
      # and than the longest episode.
      - alert: CollectorFeedBehind
        expr: max by (sink, name) (collector_feed_lag_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The NATS learner {{ $labels.name }} is {{ $value | humanizeDuration }} behind."

      - alert: CollectorDeadLetters
        expr: increase(collector_sink_dead_letters_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} rejects parts, which are kept as dead letters."

      - alert: CollectorSinkSkips
        expr: increase(collector_sink_skipped_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The best-effort sink {{ $labels.sink }} skips data."

      - alert: CollectorRefusals
        expr: increase(collector_refusals_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses messages as {{ $labels.reason }}."

      # Not `increase`: damage is mostly found at the start, before the first scrape.
      - alert: CollectorSpoolDamaged
        expr: collector_spool_damaged_records_total > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} lost {{ $value }} parts to damage: check its disk."

      - alert: CollectorSlowDisk
        expr: histogram_quantile(0.99, rate(collector_sync_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take {{ $value | humanizeDuration }}."

      - alert: CollectorReloadFailed
        expr: increase(collector_reload_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused new settings, and runs on the old ones."
