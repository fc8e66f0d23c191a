{{- if .Values.networkPolicy.enabled }}
{{- range $component := include "eta.backends" . | splitList " " | compact }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "eta.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "eta.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
      from:
        - podSelector:
            matchLabels:
              {{- include "eta.selector" (list $ "gateway") | nindent 14 }}
        {{- with and (ne $component "worker") $.Values.networkPolicy.guardsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- with $.Values.networkPolicy.metricsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
