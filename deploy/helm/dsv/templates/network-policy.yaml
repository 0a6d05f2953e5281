{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "dsv.name" . }}-worker
  labels: {{- include "dsv.labels" (list . "worker") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "dsv.selector" (list . "worker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ranks listen on ports that the kernel picks.
    - from:
        - podSelector:
            matchLabels: {{- include "dsv.selector" (list . "worker") | nindent 14 }}
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 7472}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "dsv.name" . }}-coordinator
  labels: {{- include "dsv.labels" (list . "coordinator") | nindent 4 }}
spec:
  podSelector: {{- include "dsv.coordinatorPods" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $policy.clients }}
      ports: [{port: 7470}, {port: 7471}]
    - from:
        - podSelector:
            matchLabels: {{- include "dsv.selector" (list . "worker") | nindent 14 }}
      ports: [{port: 7470}]
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 7471}]
    {{- end }}
{{- end }}
