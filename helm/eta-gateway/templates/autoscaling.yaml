{{- range $component := print "gateway " (include "eta.backends" .) | splitList " " | compact }}
{{- $values := get $.Values $component }}
{{- if $values.autoscaling.enabled }}
{{- $gauges := list "eta_guard_queue_depth" }}
{{- if eq $component "gateway" }}
{{- $gauges = list "eta_requests_in_flight" }}
{{- else if eq ($values.engine | default "") "embedded" }}
{{- $gauges = list "eta_worker_queue_depth" }}
{{- else if eq $component "worker" }}
{{- /* The waiting queue alone empties as soon as there are enough pods, which would then go. */}}
{{- $gauges = list "vllm:num_requests_waiting" "vllm:num_requests_running" }}
{{- end }}
{{- $terms := list }}
{{- range $gauges }}
{{- $terms = append $terms (printf "sum(avg_over_time(%s{stack=%q, component=%q}[1m]))" . (include "eta.stack" $) $component) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "eta.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "eta.name" (list $ $component) }}
  minReplicaCount: {{ $values.replicas }}
  maxReplicaCount: {{ $values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A model takes minutes to load, so a pod is not given up at the first lull.
        scaleDown: { stabilizationWindowSeconds: 900 }
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ join " + " $terms | quote }}
        threshold: {{ quote $values.autoscaling.target }}
        # No data is an error that keeps the pods, not an empty queue.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
