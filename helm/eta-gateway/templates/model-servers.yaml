{{- define "eta.modelEnv" -}}
{{- $root := first . }}
- { name: HF_HUB_CACHE, value: /models/hub }
{{ include "eta.secretEnv" (list "HF_TOKEN" $root.Values.hubToken) }}
{{- if $root.Values.modelCache.offline }}
- { name: HF_HUB_OFFLINE, value: "1" }
{{- end }}
{{- if not (get $root.Values (last .)).gpu }}
# torch would start a thread for each of the node's cores.
- { name: OMP_NUM_THREADS, valueFrom: { resourceFieldRef: { resource: limits.cpu } } }
{{- end }}
{{- end }}

{{- define "eta.ownServer" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) }}
image: {{ include "eta.image" (list $root "models") | quote }}
command: [eta, {{ if ne (last .) "worker" }}guard, {{ end }}{{ last . }}]
args:
  - {{ print "--model=" $values.model | quote }}
  {{- if not (kindIs "invalid" $values.threshold) }}
  - --threshold={{ $values.threshold }}
  {{- end }}
  - --device={{ if $values.gpu }}cuda{{ else }}cpu{{ end }}
  - --host=0.0.0.0
  - --port=8000
  - --drain-seconds={{ include "eta.drainSeconds" $root }}
env: {{ include "eta.modelEnv" . | quote }}
gpus: {{ if $values.gpu }}1{{ else }}0{{ end }}
# A guard exits when its GPU fails. No restart mends one that is unready for want of its endpoint.
probes: { startup: /readyz, readiness: /readyz, liveness: {{ eq (last .) "worker" | ternary "/readyz" "/healthz" }} }
mounts: []
volumes: []
{{- end }}

{{- define "eta.vllmServer" -}}
{{- $root := first . }}
{{- $worker := $root.Values.worker }}
image: {{ quote $worker.vllm.image }}
command: [vllm, serve]
args:
  - {{ quote $worker.model }}
  {{- if eq (lower $worker.model) "llava-hf/llava-1.5-7b-hf" }}
  # vLLM takes a template's text as well as its path. A change of it then replaces the pods.
  - {{ print "--chat-template=" ($root.Files.Get "files/llava-1.5.jinja") | quote }}
  {{- end }}
  - --host=0.0.0.0
  - --port=8000
  - --tensor-parallel-size={{ $worker.vllm.tensorParallelSize }}
  - --gpu-memory-utilization={{ $worker.vllm.gpuMemoryUtilization }}
  - --max-model-len={{ int $worker.vllm.maxModelLen }}
  - '--limit-mm-per-prompt={"image":{{ $worker.vllm.maxImages }}}'
  - --shutdown-timeout={{ include "eta.drainSeconds" $root }}
  - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
env: {{ print (include "eta.modelEnv" .) "\n- { name: VLLM_NO_USAGE_STATS, value: '1' }" | quote }}
gpus: {{ if $worker.gpu }}{{ $worker.vllm.tensorParallelSize }}{{ else }}0{{ end }}
probes: { startup: /health, readiness: /health, liveness: /health }
mounts:
  - { name: shm, mountPath: /dev/shm }
volumes:
  - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ $worker.vllm.shmSize }} } }
{{- end }}

{{- $cache := .Values.modelCache }}
{{- range $component := include "eta.backends" . | splitList " " | compact }}
{{- $id := list $ $component }}
{{- $values := get $.Values $component }}
{{- $server := include (eq ($values.engine | default "") "vllm" | ternary "eta.vllmServer" "eta.ownServer") $id | fromYaml }}

{{- $volume := dict "name" "models" "emptyDir" (dict "sizeLimit" $values.cacheSize) }}
{{- if or $cache.existingClaim $cache.persistent }}
{{- $claim := $cache.existingClaim | default (include "eta.name" $id) }}
{{- $volume = dict "name" "models" "persistentVolumeClaim" (dict "claimName" $claim "readOnly" $cache.offline) }}
{{- end }}

{{- /* A surge pod would wait for a GPU or a volume that the old pod holds. */}}
{{- $surge := not (or $server.gpus (include "eta.cacheOnOneNode" $)) }}

{{- include "eta.workload" (mergeOverwrite (dict "root" $) $server (dict
  "component" $component
  "args" (concat $server.args $values.extraArgs)
  "surge" $surge
  "mounts" (append $server.mounts (dict "name" "models" "mountPath" "/models" "readOnly" $cache.offline))
  "volumes" (append $server.volumes $volume)
)) }}

{{- if and $cache.persistent (not $cache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  accessModes: [{{ $cache.accessMode }}]
  {{- with $cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ $values.cacheSize }} }
{{- end }}
{{- end }}
