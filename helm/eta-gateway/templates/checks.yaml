{{- /* Values that the schema allows one by one, but that cannot work together. */}}
{{- $v := .Values }}

{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) }}
{{- fail "Services are named after the release: start its name with a letter, and use no dots." }}
{{- end }}

{{- if not (or $v.auth.existingSecret $v.auth.allowAnonymous) }}
{{- fail "Set auth.existingSecret, or auth.allowAnonymous if something in front checks callers." }}
{{- end }}

{{- if and $v.gateway.policies $v.auth.allowAnonymous }}
{{- fail "gateway.policies go by key name, so they cannot work with auth.allowAnonymous." }}
{{- end }}

{{- range $name, $_ := $v.gateway.settings }}
{{- $owners := dict "ETA_API_KEYS" "auth.existingSecret" "ETA_ALLOW_ANONYMOUS" "auth.allowAnonymous" "ETA_WORKER_API_KEY" "worker.apiKey" "ETA_WORKER_URL" "worker.url" "ETA_CLIP_URL" "clip.url" "ETA_REWARD_URL" "reward.url" "ETA_API_KEYS_FILE" "auth.existingSecret" "ETA_POLICIES" "gateway.policies" }}
{{- with get $owners $name }}
{{- fail (printf "Take %s out of gateway.settings: %s sets it." $name .) }}
{{- end }}
{{- end }}

{{- if and $v.modelCache.offline (not $v.modelCache.existingClaim) }}
{{- fail "modelCache.offline needs modelCache.existingClaim: a claim that holds the weights." }}
{{- end }}

{{- if and $v.ingress.enabled (not $v.ingress.host) }}
{{- fail "Set ingress.host." }}
{{- end }}

{{- if and $v.monitoring.serviceMonitor (include "eta.backends" .) $v.networkPolicy.enabled (not $v.networkPolicy.metricsFrom) }}
{{- fail "The NetworkPolicy would keep Prometheus out: name its pods in networkPolicy.metricsFrom." }}
{{- end }}

{{- range $component := print "gateway " (include "eta.backends" .) | splitList " " | compact }}
{{- $values := get $v $component }}
{{- if $values.autoscaling.enabled }}
{{- if not (and $v.monitoring.serviceMonitor $v.monitoring.prometheusUrl) }}
{{- fail (printf "%s.autoscaling reads Prometheus: set monitoring.serviceMonitor and monitoring.prometheusUrl." $component) }}
{{- end }}
{{- if lt (int $values.autoscaling.maxReplicas) (int $values.replicas) }}
{{- fail (printf "%s.autoscaling.maxReplicas is below %s.replicas." $component $component) }}
{{- end }}
{{- end }}
{{- if and (ne $component "gateway") (include "eta.cacheOnOneNode" $) (gt (include "eta.mostReplicas" $values | int) 1) }}
{{- fail (printf "Replicas of %s cannot share a ReadWriteOnce claim: set modelCache.accessMode=ReadWriteMany, modelCache.existingClaim or modelCache.persistent=false." $component) }}
{{- end }}
{{- end }}
