{{- /* Where the gateway's replicas keep their responses. */}}
{{- $store := .Values.store }}

{{- define "eta.storePassword" -}}
{{- $generated := dict "existingSecret" (include "eta.name" (list . "store")) "key" "password" }}
{{- $given := .Values.store.password }}
{{- include "eta.secretEnv" (list "STORE_PASSWORD" (empty $given.existingSecret | ternary $generated $given)) }}
{{- end }}

{{- define "eta.storeEnv" -}}
{{- $store := .Values.store }}
{{- range $name := list "ETA_STORE" "ETA_STORE_MAX_BYTES" }}
{{- if hasKey $.Values.gateway.settings $name }}
{{- fail (printf "Take %s out of gateway.settings: `store` sets it." $name) }}
{{- end }}
{{- end }}
{{- if not $store.enabled }}
- { name: ETA_STORE, value: "off" }
{{- else if $store.url.existingSecret }}
{{ include "eta.secretEnv" (list "ETA_STORE" $store.url) }}
{{- else }}
{{ include "eta.storePassword" . }}
- name: ETA_STORE
  value: valkey://:$(STORE_PASSWORD)@{{ include "eta.name" (list . "store") }}:6379/0
{{- end }}
- { name: ETA_STORE_MAX_BYTES, value: {{ mul $store.mebibytes 1048576 | quote }} }
{{- end }}

{{- if and $store.enabled (not $store.url.existingSecret) }}
{{- $id := list $ "store" }}
{{- $name := include "eta.name" $id }}

{{- if not $store.password.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "password" "" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
data:
  password: {{ $kept | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  replicas: 1
  # Two pods at once would be two stores.
  strategy: { type: Recreate }
  selector:
    matchLabels:
      {{- include "eta.selector" $id | nindent 6 }}
  template:
    metadata:
      labels:
        # Without the chart's version, so that an upgrade does not empty it.
        {{- merge (include "eta.selector" $id | fromYaml) ($store.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $store.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "eta.podDefaults" $ | nindent 6 }}
      {{- with pick $store "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: store
          image: {{ quote $store.image }}
          {{- include "eta.containerDefaults" $ | nindent 10 }}
          command: [valkey-server]
          # Nothing goes to disk, and the gateway, not Valkey, decides what makes way.
          args: [
            --requirepass, $(STORE_PASSWORD), --save, "", --appendonly, "no",
            --maxmemory, {{ div (mul $store.mebibytes 3) 2 }}mb, --maxmemory-policy, noeviction,
          ]
          env:
            {{- include "eta.storePassword" $ | nindent 12 }}
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 5
          resources:
            {{- $limit := dict "limits" (dict "memory" (printf "%dMi" (add (mul $store.mebibytes 2) 256))) }}
            {{- merge (deepCopy ($store.resources | default dict)) $limit | toYaml | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  selector:
    {{- include "eta.selector" $id | nindent 4 }}
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }

{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "eta.selector" $id | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6379
      from:
        - podSelector:
            matchLabels:
              {{- include "eta.selector" (list $ "gateway") | nindent 14 }}
{{- end }}
{{- end }}
