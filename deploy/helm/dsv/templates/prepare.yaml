{{- define "dsv.preparePod" -}}
{{- $prepare := .Values.prepare -}}
metadata:
  labels: {{- include "dsv.selector" (list . "prepare") | nindent 4 }}
spec:
  {{- include "dsv.pod" . | nindent 2 }}
  restartPolicy: Never
  {{- if $prepare.gpus }}
  {{- with .Values.worker.runtimeClassName }}
  runtimeClassName: {{ . }}
  {{- end }}
  nodeSelector: {{ toJson .Values.worker.nodeSelector }}
  tolerations: {{ toJson .Values.worker.tolerations }}
  {{- end }}
  containers:
    - name: prepare
      {{- include "dsv.image" (list . "worker") | nindent 6 }}
      {{- include "dsv.containerSecurity" list | nindent 6 }}
      {{- include "dsv.resources" (list $prepare.resources (dict .Values.worker.gpuResource $prepare.gpus)) | nindent 6 }}
      command: [dsv, prepare]
      {{- $args := list $prepare.source "--out" $prepare.out }}
      {{- if gt (int $prepare.parts) 1 }}
      {{- $args = append $args (printf "--part=$(JOB_COMPLETION_INDEX)/%d" (int $prepare.parts)) }}
      {{- end }}
      args: {{ concat $args $prepare.args | toStrings | toJson }}
      {{- include "dsv.secretEnvironment" . | nindent 6 }}
      env: {{- include "dsv.pythonEnvironment" . | nindent 8 }}
      volumeMounts: {{- include "dsv.mounts" . | nindent 8 }}
  volumes: {{- include "dsv.volumes" . | nindent 4 }}
{{- end }}

{{- if .Values.prepare.enabled }}
{{- $pod := include "dsv.preparePod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot be changed, so another pod makes another Job.
  name: {{ include "dsv.name" . }}-prepare-{{ sha256sum $pod | trunc 8 }}
  labels: {{- include "dsv.labels" (list . "prepare") | nindent 4 }}
spec:
  {{- $parts := int .Values.prepare.parts }}
  {{- if gt $parts 1 }}
  completionMode: Indexed
  completions: {{ $parts }}
  parallelism: {{ $parts }}
  {{- end }}
  # Each try resumes where the last one stopped.
  backoffLimit: {{ mul 3 $parts }}
  template: {{- $pod | nindent 4 }}
{{- end }}
