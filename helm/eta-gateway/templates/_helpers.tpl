{{/* Most helpers take (list $ COMPONENT), where COMPONENT is gateway, worker, clip or reward. */}}

{{- define "eta.name" -}}
{{- $root := first . -}}
{{ $root.Release.Name }}-{{ last . }}
{{- end }}

{{- define "eta.selector" -}}
app.kubernetes.io/name: eta-gateway
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "eta.labels" -}}
{{- $root := first . -}}
{{ include "eta.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "eta.metadata" -}}
name: {{ include "eta.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "eta.labels" . | nindent 2 }}
{{- end }}

{{/* The model servers that this release runs, separated by spaces. */}}
{{- define "eta.backends" -}}
{{- range list "clip" "reward" "worker" }}{{ if not (get $.Values .).url }}{{ . }} {{ end }}{{ end }}
{{- end }}

{{- define "eta.url" -}}
http://{{ include "eta.name" . }}:8000
{{- end }}

{{/* (list $ gateway|models) */}}
{{- define "eta.image" -}}
{{- $root := first . -}}
{{- with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end -}}
eta-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/* Tells this release's series from another's, in dashboards, alerts and autoscaling. */}}
{{- define "eta.stack" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "eta.shutdownMargin" -}}
{{ div .Values.shutdownSeconds 10 }}
{{- end }}

{{- define "eta.drainSeconds" -}}
{{ sub .Values.shutdownSeconds (mul 2 (include "eta.shutdownMargin" .)) }}
{{- end }}

{{/* Not empty if each model server has a claim of its own that only one node can mount. */}}
{{- define "eta.cacheOnOneNode" -}}
{{- with .Values.modelCache -}}
{{ if and .persistent (not .existingClaim) (eq .accessMode "ReadWriteOnce") }}true{{ end }}
{{- end }}
{{- end }}

{{- define "eta.mostReplicas" -}}
{{ ternary .autoscaling.maxReplicas .replicas .autoscaling.enabled | int }}
{{- end }}

{{/* (list VARIABLE {existingSecret, key}) */}}
{{- define "eta.secretEnv" -}}
{{- $variable := first . -}}
{{- with last . }}{{ if .existingSecret -}}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: { name: {{ quote .existingSecret }}, key: {{ quote .key }} }
{{- end }}{{ end }}
{{- end }}

{{- define "eta.podDefaults" -}}
automountServiceAccountToken: false
# A Service whose name starts with "eta" would inject ETA_ variables, which stop the gateway.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
  fsGroupChangePolicy: OnRootMismatch
  {{- range $field, $id := .Values.podSecurityContext }}
  {{- if not (kindIs "invalid" $id) }}
  {{ $field }}: {{ toJson $id }}
  {{- end }}
  {{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "eta.containerDefaults" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}
