{{/*
One component's Deployment, Service and disruption budget.
Takes root, component, image, command, args, env, probes {startup, readiness, liveness},
and optionally gpus, surge, mounts and volumes.
*/}}
{{- define "eta.workload" -}}
{{- $root := .root }}
{{- $id := list $root .component }}
{{- $values := get $root.Values .component }}
{{- $resources := deepCopy ($values.resources | default dict) }}
{{- if .gpus }}
{{- $resources = merge (dict "limits" (dict $values.gpu .gpus)) $resources }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $root.Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 .surge }}
      maxUnavailable: {{ ternary 0 1 .surge }}
  selector:
    matchLabels:
      {{- include "eta.selector" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "eta.labels" $id | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "eta.podDefaults" $root | nindent 6 }}
      {{- with pick $values "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "eta.selector" $id | nindent 14 }}
      terminationGracePeriodSeconds: {{ int $root.Values.shutdownSeconds }}
      containers:
        - name: {{ .component }}
          image: {{ quote .image }}
          {{- include "eta.containerDefaults" $root | nindent 10 }}
          command: {{ toJson .command }}
          args:
            {{- toYaml .args | nindent 12 }}
          env:
            # The root is read-only, and torch asks for a name that an arbitrary UID lacks.
            - { name: HOME, value: /tmp }
            - { name: USER, value: eta }
            {{- with $root.Values.tracing.endpoint }}
            - { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }} }
            {{- end }}
            {{- concat (fromYamlArray .env) ($values.env | default list) | toYaml | nindent 12 }}
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: {{ .probes.startup }}, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $root.Values.startupSeconds 5 }}
          readinessProbe:
            httpGet: { path: {{ .probes.readiness }}, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: {{ .probes.liveness }}, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: {{ include "eta.shutdownMargin" $root }} }
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            {{- concat (.mounts | default list) (list (dict "name" "tmp" "mountPath" "/tmp")) ($values.extraVolumeMounts | default list) | toYaml | nindent 12 }}
      volumes:
        {{- concat (.volumes | default list) (list (dict "name" "tmp" "emptyDir" dict)) ($values.extraVolumes | default list) | toYaml | nindent 8 }}
---
# It balances connections, not requests, and a search keeps one connection to each back end:
# so its rounds reach one replica's cache. Session affinity would pin all of a gateway's load.
apiVersion: v1
kind: Service
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  selector:
    {{- include "eta.selector" $id | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "eta.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "eta.selector" $id | nindent 6 }}
{{- end }}
{{- end }}
