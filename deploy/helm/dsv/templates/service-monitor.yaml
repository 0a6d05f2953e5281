{{- if .Values.serviceMonitor.enabled }}
{{- range $component := list "coordinator" "worker" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "dsv.name" $ }}-{{ $component }}
  labels:
    {{- include "dsv.labels" (list $ $component) | nindent 4 }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "dsv.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - interval: {{ $.Values.serviceMonitor.interval }}
      {{- if eq $component "worker" }}
      port: metrics
      {{- else }}
      port: https
      scheme: https
      authorization:
        credentials: {name: {{ include "dsv.tokensSecret" $ }}, key: viewer-token}
      tlsConfig:
        serverName: {{ include "dsv.name" $ }}-coordinator
        ca:
          secret: {name: {{ include "dsv.tlsSecret" $ }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- end }}
