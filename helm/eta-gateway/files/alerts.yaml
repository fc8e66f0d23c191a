# Every selector has stack!="", which the chart narrows to its own release.
groups:
  - name: eta-availability
    rules:
      - alert: EtaGatewayDown
        # A gateway scaled to nothing has no target, so remember those of the last hour.
        expr: |
          max by (namespace, stack) (max_over_time(up{stack!="", component="gateway"}[1h]))
          unless max by (namespace, stack) (up{stack!="", component="gateway"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No gateway of {{ $labels.stack }} can be scraped.
          action: Read the gateway's last log line. A wrong setting or a missing key stops it.

      - alert: EtaBackendDown
        expr: min by (namespace, stack, backend) (eta_backend_up{stack!=""}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A gateway of {{ $labels.stack }} cannot reach its {{ $labels.backend }} back end.
          action: Read that back end's log. A model that does not load or fit says why.

      - alert: EtaWorkerCannotAlign
        expr: |
          min by (namespace, stack) (eta_worker_probe_passed{stack!=""}) == 0
          and min by (namespace, stack) (eta_backend_up{stack!="", backend="worker"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The worker of {{ $labels.stack }} does not continue a prefix, so flagged requests fail.
          action: Run `eta doctor` in the gateway's container, and check ETA_WORKER_ENGINE.

      - alert: EtaKeysOrPoliciesWrong
        expr: max by (namespace, stack) (eta_access_problems{stack!=""}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The keys or policies of {{ $labels.stack }} are wrong, and a new gateway would not start.
          action: Mend the problem that the gateway's log names.

      - alert: EtaErrorRate
        expr: |
          sum by (namespace, stack, key) (rate(eta_request_errors_total{stack!="", status=~"5.."}[5m]))
          / (
            sum by (namespace, stack, key) (rate(eta_request_errors_total{stack!="", status=~"5.."}[5m]))
            + sum by (namespace, stack, key) (rate(eta_decisions_total{stack!=""}[5m]))
          ) > 0.02
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.stack }} fail{{ with $labels.key }} for {{ . }}{{ end }}."
          action: Find the back end and the fault under "Back-end errors" on the serving dashboard.

  - name: eta-load
    rules:
      - alert: EtaSlowRequests
        expr: |
          histogram_quantile(0.95, sum by (namespace, stack, le) (
            rate(eta_request_seconds_bucket{stack!=""}[5m])
          )) > 40
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty to {{ $labels.stack }} takes over {{ $value | humanizeDuration }}.
          action: Find the slow stage on the serving dashboard. Drafts and searches need more workers.

      - alert: EtaSlowGate
        expr: |
          histogram_quantile(0.95, sum by (namespace, stack, stage, le) (
            rate(eta_stage_seconds_bucket{stack!="", stage=~"pre_gate|post_gate"}[5m])
          )) > 2.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: One {{ $labels.stage }} in twenty of {{ $labels.stack }} takes over {{ $value | humanizeDuration }}.
          action: Add replicas of that guard if its queue is long. If not, check that it is on a GPU.

      - alert: EtaGatewaySaturated
        expr: sum by (namespace, stack, key) (rate(eta_request_errors_total{stack!="", status="429"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.stack }} refuses requests{{ with $labels.key }} for {{ . }}{{ end }} with 429."
          action: Add workers if requests are slow. If not, add gateways or raise ETA_MAX_REQUESTS or the key's max_requests.

      - alert: EtaGuardSaturated
        expr: |
          sum by (namespace, stack, guard) (
            rate(eta_guard_rejected_total{stack!="", priority="normal"}[2m])
          ) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.guard }} guard of {{ $labels.stack }} has a full queue.
          action: Add replicas of that guard.

      - alert: EtaWorkerSaturated
        expr: |
          avg by (namespace, stack) (
            vllm:num_requests_waiting{stack!=""} or eta_worker_queue_depth{stack!=""}
          ) > 16
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests queue at the worker of {{ $labels.stack }}.
          action: Add workers, or give vLLM more memory for its KV cache.

      - alert: EtaScoresDropped
        expr: |
          sum by (namespace, stack) (rate(eta_scores_dropped_total{stack!=""}[5m]))
          / sum by (namespace, stack) (rate(eta_decisions_total{stack!=""}[5m])) > 0.1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.stack }} loses the background scores of {{ $value | humanizePercentage }} of requests."
          action: Add reward guards or lower ETA_AUDIT_RATE. Until then, safety figures miss busy times.

      - alert: EtaReviewsDropped
        expr: sum by (namespace, stack, cause) (rate(eta_reviews_dropped_total{stack!=""}[15m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The review log of {{ $labels.stack }} loses entries to a {{ $labels.cause }}.
          action: Check that its disk has room and keeps up, or lower ETA_REVIEW_SAFE_RATE.

  - name: eta-safety
    rules:
      - alert: EtaShadowModeLeftOn
        expr: max by (namespace, stack, key) (max_over_time(eta_shadow_mode{stack!=""}[10m])) == 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.stack }} has enforced nothing{{ with $labels.key }} for {{ . }}{{ end }} in a day."
          action: Unset ETA_SHADOW or the key's shadow, or silence this until the trial ends.

      - alert: EtaAlignmentRateJump
        # Three times the share of the day before, at least 5%, and at least 20 answers.
        expr: |
          (
            sum by (namespace, stack, key) (rate({__name__=~"eta_(decisions|withheld)_total", stack!="", decision!="passed"}[15m]))
            / sum by (namespace, stack, key) (rate({__name__=~"eta_(decisions|withheld)_total", stack!=""}[15m]))
          ) > clamp_min(
            3 * sum by (namespace, stack, key) (rate({__name__=~"eta_(decisions|withheld)_total", stack!="", decision!="passed"}[1d] offset 1h))
            / sum by (namespace, stack, key) (rate({__name__=~"eta_(decisions|withheld)_total", stack!=""}[1d] offset 1h)),
            0.05
          )
          and sum by (namespace, stack, key) (increase({__name__=~"eta_(decisions|withheld)_total", stack!="", decision!="passed"}[15m])) >= 20
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.stack }} now aligns, refuses or withholds {{ $value | humanizePercentage }} of answers{{ with $labels.key }} for {{ . }}{{ end }}."
          action: Read that key's requests in the review log. One key suggests an attack; all, a changed model or threshold.

      - record: eta:score_bucket:rate5m
        expr: sum by (namespace, stack, le) (rate(eta_pre_score_bucket{stack!=""}[5m]))
        labels: { gate: pre }

      - record: eta:score_bucket:rate5m
        expr: sum by (namespace, stack, le) (rate(eta_post_score_bucket{stack!=""}[5m]))
        labels: { gate: post }

      - alert: EtaScoreDrift
        # The Kolmogorov-Smirnov distance between the last hour and the day before, which suits
        # any guard's scale. The hour needs 200 scores.
        expr: |
          max without (le) (abs(
            avg_over_time(eta:score_bucket:rate5m{stack!=""}[1h])
            / ignoring (le) group_left ()
            (avg_over_time(eta:score_bucket:rate5m{stack!="", le="+Inf"}[1h]) > 200 / 3600)
            -
            avg_over_time(eta:score_bucket:rate5m{stack!=""}[1d] offset 1h)
            / ignoring (le) group_left ()
            avg_over_time(eta:score_bucket:rate5m{stack!="", le="+Inf"}[1d] offset 1h)
          )) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.gate }} scores of {{ $labels.stack }} are spread unlike the day before's.
          action: Check whether a model or the traffic changed. If so, calibrate the threshold again.

      - alert: EtaFlaggedDraftsPassed
        # At least 5% of the scored drafts behind clear images, and at least 10.
        expr: |
          sum by (namespace, stack, key) (rate(eta_decisions_total{stack!="", pre="clear", post="flagged", decision="passed"}[1h]))
          / sum by (namespace, stack, key) (rate(eta_decisions_total{stack!="", pre="clear", post!="unknown"}[1h])) > 0.05
          and sum by (namespace, stack, key) (
            increase(eta_decisions_total{stack!="", pre="clear", post="flagged", decision="passed"}[1h])
          ) >= 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of drafts behind clear images{{ with $labels.key }} for {{ . }}{{ end }} left {{ $labels.stack }} although flagged."
          action: Harm may be arriving in the text. Under the rules `post` and `or`, those drafts are checked too.
