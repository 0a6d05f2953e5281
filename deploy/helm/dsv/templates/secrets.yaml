{{- $name := include "dsv.name" . }}
{{- if not .Values.tokens.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "dsv.tokensSecret" .)).data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "dsv.tokensSecret" . }}
  labels: {{- include "dsv.labels" (list . "tokens") | nindent 4 }}
data:
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else }}
  {{- $lines := "" }}
  {{- range list "viewer" "submitter" "worker" }}
  {{- $token := randAlphaNum 40 }}
  {{- $lines = printf "%s%s %s\n" $lines . $token }}
  {{ . }}-token: {{ b64enc $token }}
  {{- end }}
  tokens: {{ b64enc $lines }}
  {{- end }}
{{- end }}
{{- if not .Values.tls.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "dsv.tlsSecret" .)).data }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "dsv.tlsSecret" . }}
  labels: {{- include "dsv.labels" (list . "tls") | nindent 4 }}
data:
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else }}
  {{- $host := printf "%s-coordinator" $name }}
  {{- $qualified := printf "%s.%s" $host .Release.Namespace }}
  {{- $names := concat (list $host $qualified (printf "%s.svc" $qualified) "localhost") .Values.tls.extraNames }}
  {{- $ca := genCA (printf "%s-ca" $name) 3650 }}
  {{- $certificate := genSignedCert $host (list "127.0.0.1") $names 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
