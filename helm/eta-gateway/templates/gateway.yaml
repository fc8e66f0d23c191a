{{- define "eta.gatewayEnv" -}}
- name: ETA_WORKER_URL
  value: {{ .Values.worker.url | default (printf "%s/v1" (include "eta.url" (list . "worker"))) | quote }}
- name: ETA_CLIP_URL
  value: {{ .Values.clip.url | default (include "eta.url" (list . "clip")) | quote }}
- name: ETA_REWARD_URL
  value: {{ .Values.reward.url | default (include "eta.url" (list . "reward")) | quote }}
{{ include "eta.secretEnv" (list "ETA_WORKER_API_KEY" .Values.worker.apiKey) }}
{{- if .Values.auth.allowAnonymous }}
- name: ETA_ALLOW_ANONYMOUS
  value: "true"
{{- else }}
- { name: ETA_API_KEYS_FILE, value: /etc/eta/keys }
- { name: ETA_POLICIES, value: /etc/eta/policies.toml }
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

{{- /* Files, since the kubelet updates those in a running pod. */}}
{{- define "eta.accessVolume" -}}
{{- if not .Values.auth.allowAnonymous }}
mounts:
  - { name: access, mountPath: /etc/eta, readOnly: true }
volumes:
  - name: access
    projected:
      sources:
        - secret:
            name: {{ quote .Values.auth.existingSecret }}
            items: [{ key: {{ quote .Values.auth.key }}, path: keys }]
        - configMap:
            name: {{ include "eta.name" (list . "policies") }}
{{- end }}
{{- end }}

{{- if not .Values.auth.allowAnonymous }}
---
# It is there even if it is empty, so that the first policy restarts nothing either.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "eta.metadata" (list $ "policies") | nindent 2 }}
data:
  policies.toml: |
    # From gateway.policies.
    {{- range $name, $policy := .Values.gateway.policies }}
    [{{ quote $name }}]
    {{- range $field, $value := $policy }}
    {{ $field }} = {{ if and (eq $field "floor") (kindIs "bool" $value) }}"off"{{ else }}{{ toJson $value }}{{ end }}
    {{- end }}
    {{- end }}
{{- end }}

{{- include "eta.workload" (merge (include "eta.accessVolume" $ | fromYaml) (dict
  "root" $
  "component" "gateway"
  "image" (include "eta.image" (list $ "gateway"))
  "command" (list "eta" "gateway")
  "args" (list "--host=0.0.0.0" "--port=8000" (print "--drain-seconds=" (include "eta.drainSeconds" $)))
  "env" (include "eta.gatewayEnv" $)
  "probes" (dict "startup" "/healthz" "readiness" "/readyz" "liveness" "/healthz")
  "surge" true
)) }}
