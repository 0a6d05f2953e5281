{{- if and .Values.serviceMonitor.enabled .Values.serviceMonitor.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "dsv.name" . }}
  labels:
    {{- include "dsv.labels" (list . "alerts") | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
