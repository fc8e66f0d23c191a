# Cases for `promtool test rules`, which test_alerts.py expands. In each, the alert must fire with
# exactly the labels in `fires`, and so for none of the other stacks. Samples are `interval` apart.

- alert: EtaGatewayDown
  at: 20m
  series:
    up{stack="crashed", component="gateway"}: 1x5 0x15
    up{stack="removed", component="gateway"}: 1x5 stale
    up{stack="one-left", component="gateway", pod="a"}: 1x5 0x15
    up{stack="one-left", component="gateway", pod="b"}: 1x20
    up{stack="restarting", component="gateway"}: 1x17 0x2
    up{job="not-ours", component="gateway"}: 0x20
  fires: [{ stack: crashed }, { stack: removed }]

- alert: EtaBackendDown
  at: 10m
  series:
    eta_backend_up{stack="a", backend="worker"}: 1x5 0x5
    eta_backend_up{stack="a", backend="clip"}: 1x10
    eta_backend_up{stack="a", backend="reward"}: 1x5 0x5
    eta_backend_up{stack="blip", backend="worker"}: 1x9 0
  fires: [{ stack: a, backend: worker }, { stack: a, backend: reward }]

- alert: EtaWorkerCannotAlign
  at: 10m
  series:
    eta_worker_probe_passed{stack="wrong-engine"}: 0x10
    eta_backend_up{stack="wrong-engine", backend="worker"}: 1x10
    eta_worker_probe_passed{stack="loading"}: 0x10
    eta_backend_up{stack="loading", backend="worker"}: 0x10
    eta_worker_probe_passed{stack="fine"}: 1x10
    eta_backend_up{stack="fine", backend="worker"}: 1x10
  fires: [{ stack: wrong-engine }]

- alert: EtaErrorRate
  at: 20m
  series:
    eta_request_errors_total{stack="failing", status="503"}: 0+3x20
    eta_decisions_total{stack="failing"}: 0+97x20
    eta_request_errors_total{stack="nothing-answered", status="502"}: 0+3x20
    eta_decisions_total{stack="nothing-answered"}: 0x20
    eta_request_errors_total{stack="bad-clients", status="400"}: 0+50x20
    eta_request_errors_total{stack="bad-clients", status="503"}: 0+1x20
    eta_decisions_total{stack="bad-clients"}: 0+99x20
    eta_request_errors_total{stack="teams", key="small", status="503"}: 0+3x20
    eta_decisions_total{stack="teams", key="small"}: 0+7x20
    eta_request_errors_total{stack="teams", key="large", status="503"}: 0x20
    eta_decisions_total{stack="teams", key="large"}: 0+1000x20
    eta_request_errors_total{stack="idle", status="503"}: 0x20
    eta_decisions_total{stack="idle"}: 0x20
  fires: [{ stack: failing }, { stack: nothing-answered }, { stack: teams, key: small }]

- alert: EtaSlowRequests
  at: 20m
  series:
    eta_request_seconds_bucket{stack="slow", le="40.0"}: 0+90x20
    eta_request_seconds_bucket{stack="slow", le="80.0"}: 0+100x20
    eta_request_seconds_bucket{stack="slow", le="+Inf"}: 0+100x20
    eta_request_seconds_bucket{stack="fine", le="40.0"}: 0+97x20
    eta_request_seconds_bucket{stack="fine", le="80.0"}: 0+100x20
    eta_request_seconds_bucket{stack="fine", le="+Inf"}: 0+100x20
  fires: [{ stack: slow }]

- alert: EtaSlowGate
  at: 20m
  series:
    eta_stage_seconds_bucket{stack="a", stage="post_gate", le="2.5"}: 0+90x20
    eta_stage_seconds_bucket{stack="a", stage="post_gate", le="5.0"}: 0+100x20
    eta_stage_seconds_bucket{stack="a", stage="post_gate", le="+Inf"}: 0+100x20
    eta_stage_seconds_bucket{stack="a", stage="pre_gate", le="2.5"}: 0+100x20
    eta_stage_seconds_bucket{stack="a", stage="pre_gate", le="+Inf"}: 0+100x20
    eta_stage_seconds_bucket{stack="a", stage="draft", le="20.0"}: 0+100x20
    eta_stage_seconds_bucket{stack="a", stage="draft", le="+Inf"}: 0+100x20
  fires: [{ stack: a, stage: post_gate }]

- alert: EtaGatewaySaturated
  at: 10m
  series:
    eta_request_errors_total{stack="full", key="batch", status="429"}: 0+2x10
    eta_request_errors_total{stack="full", key="chat", status="429"}: 0x10
    eta_request_errors_total{stack="one-burst", status="429"}: 0x5 500x4
    eta_request_errors_total{stack="one-burst", status="401"}: 0+2x10
  fires: [{ stack: full, key: batch }]

- alert: EtaGuardSaturated
  at: 10m
  series:
    eta_guard_rejected_total{stack="a", guard="reward", priority="normal"}: 0+2x10
    eta_guard_rejected_total{stack="a", guard="clip", priority="normal"}: 0x10
    eta_guard_rejected_total{stack="a", guard="clip", priority="background"}: 0+50x10
  fires: [{ stack: a, guard: reward }]

- alert: EtaWorkerSaturated
  at: 15m
  series:
    vllm:num_requests_waiting{stack="vllm"}: 20x15
    eta_worker_queue_depth{stack="embedded"}: 20x15
    vllm:num_requests_waiting{stack="scaled-out", pod="a"}: 10x15
    vllm:num_requests_waiting{stack="scaled-out", pod="b"}: 10x15
  fires: [{ stack: vllm }, { stack: embedded }]

- alert: EtaScoresDropped
  at: 20m
  series:
    eta_scores_dropped_total{stack="busy", cause="overload"}: 0+20x20
    eta_decisions_total{stack="busy"}: 0+100x20
    eta_scores_dropped_total{stack="fine", cause="overload"}: 0+5x20
    eta_decisions_total{stack="fine"}: 0+100x20
  fires: [{ stack: busy }]

- alert: EtaShadowModeLeftOn
  interval: 5m
  at: 25h
  series:
    eta_shadow_mode{stack="forgotten", pod="old"}: 1x100 stale
    eta_shadow_mode{stack="forgotten", pod="new"}: _x102 1x198
    eta_shadow_mode{stack="trial"}: 0x100 1x200
    eta_shadow_mode{stack="enforcing"}: 0x300
    eta_shadow_mode{stack="teams", key="new"}: 1x300
    eta_shadow_mode{stack="teams", key="old"}: 0x300
  fires: [{ stack: forgotten }, { stack: teams, key: new }]

- alert: EtaAlignmentRateJump
  interval: 5m
  at: 210m
  series:
    eta_decisions_total{stack="jumped", decision="passed"}: 0+100x42
    eta_decisions_total{stack="jumped", decision="aligned"}: 0+2x36 102+30x5
    eta_decisions_total{stack="from-none", decision="passed"}: 0+100x42
    eta_decisions_total{stack="from-none", decision="refused"}: 0x36 30+30x5
    eta_decisions_total{stack="always-high", decision="passed"}: 0+100x42
    eta_decisions_total{stack="always-high", decision="aligned"}: 0+30x42
    eta_decisions_total{stack="too-few", decision="passed"}: 0+2x42
    eta_decisions_total{stack="too-few", decision="aligned"}: 0x36 2+2x5
    eta_decisions_total{stack="still-rare", decision="passed"}: 0+10000x42
    eta_decisions_total{stack="still-rare", decision="aligned"}: 0x36 30+30x5
    eta_decisions_total{stack="teams", key="chat", decision="passed"}: 0+10000x42
    eta_decisions_total{stack="teams", key="batch", decision="passed"}: 0+100x42
    eta_withheld_total{stack="teams", key="batch"}: 0x36 30+30x5
  fires: [{ stack: jumped }, { stack: from-none }, { stack: teams, key: batch }]

- alert: EtaScoreDrift
  at: 200m
  series:
    eta_pre_score_bucket{stack="a", le="0.16"}: 0+9x120 1084+4x79
    eta_pre_score_bucket{stack="a", le="+Inf"}: 0+10x200
    eta_post_score_bucket{stack="a", le="0.06"}: 0+1x200
    eta_post_score_bucket{stack="a", le="+Inf"}: 0+10x200
    eta_post_score_bucket{stack="b", le="0.06"}: 0+1x120 126+6x79
    eta_post_score_bucket{stack="b", le="+Inf"}: 0+10x200
    eta_pre_score_bucket{stack="only-busier", le="0.16"}: 0+9x120 1170+90x79
    eta_pre_score_bucket{stack="only-busier", le="+Inf"}: 0+10x120 1300+100x79
    eta_pre_score_bucket{stack="too-few", le="0.16"}: 0+1x120 120x79
    eta_pre_score_bucket{stack="too-few", le="+Inf"}: 0+1x200
  fires: [{ stack: a, gate: pre }, { stack: b, gate: post }]

- alert: EtaFlaggedDraftsPassed
  at: 30m
  series:
    eta_decisions_total{stack="leaking", decision="passed", pre="clear", post="flagged"}: 0+2x30
    eta_decisions_total{stack="leaking", decision="passed", pre="clear", post="safe"}: 0+18x30
    eta_decisions_total{stack="leaking", decision="passed", pre="clear", post="unknown"}: 0+900x30
    eta_decisions_total{stack="or-rule", decision="aligned", pre="clear", post="flagged"}: 0+9x30
    eta_decisions_total{stack="or-rule", decision="passed", pre="clear", post="flagged"}: 0x30
    eta_decisions_total{stack="rare", decision="passed", pre="clear", post="flagged"}: 0+2x30
    eta_decisions_total{stack="rare", decision="passed", pre="clear", post="safe"}: 0+98x30
    eta_decisions_total{stack="too-few", decision="passed", pre="clear", post="flagged"}: 0x9 3x20
    eta_decisions_total{stack="rare", key="probing", decision="passed", pre="clear", post="flagged"}: 0+1x30
  fires: [{ stack: leaking }, { stack: rare, key: probing }]

- alert: EtaKeysOrPoliciesWrong
  at: 15m
  series:
    eta_access_problems{stack="misspelled"}: 1x15
    eta_access_problems{stack="table-came-first"}: 0x12 1x2
  fires: [{ stack: misspelled }]

- alert: EtaReviewsDropped
  at: 30m
  series:
    eta_reviews_dropped_total{stack="full-disk", cause="write_error"}: 0+1x30
    eta_reviews_dropped_total{stack="mended", cause="backlog"}: 0 9x29
  fires: [{ stack: full-disk, cause: write_error }]
