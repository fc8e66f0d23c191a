{{- define "eta.gatewayEnv" -}}
- name: ETA_WORKER_URL
  value: {{ .Values.worker.url | default (printf "%s/v1" (include "eta.url" (list . "worker"))) | quote }}
- name: ETA_CLIP_URL
  value: {{ include "eta.url" (list . "clip") }}
- name: ETA_REWARD_URL
  value: {{ include "eta.url" (list . "reward") }}
{{ include "eta.secretEnv" (list "ETA_WORKER_API_KEY" .Values.worker.apiKey) }}
{{- if .Values.auth.allowAnonymous }}
- name: ETA_ALLOW_ANONYMOUS
  value: "true"
{{- else }}
{{ include "eta.secretEnv" (list "ETA_API_KEYS" .Values.auth) }}
{{- end }}
{{ include "eta.storeEnv" . }}
{{- range $name, $value := .Values.gateway.settings }}
- name: {{ $name }}
  {{- if kindIs "slice" $value }}
  value: {{ join "," $value | quote }}
  {{- else if kindIs "string" $value }}
  value: {{ quote $value }}
  {{- else if and (eq $name "ETA_FLOOR") (eq (toJson $value) "false") }}
  value: "off" # YAML reads a bare `off` as false.
  {{- else }}
  value: {{ toJson $value | quote }} # `quote` alone would write a large number as 1e+08.
  {{- end }}
{{- end }}
{{- end }}

{{- include "eta.workload" (dict
  "root" $
  "component" "gateway"
  "image" (include "eta.image" (list $ "gateway"))
  "command" (list "eta" "gateway")
  "args" (list "--host=0.0.0.0" "--port=8000" (print "--drain-seconds=" (include "eta.drainSeconds" $)))
  "env" (include "eta.gatewayEnv" $)
  "probes" (dict "startup" "/healthz" "readiness" "/readyz" "liveness" "/healthz")
  "surge" true
) }}
