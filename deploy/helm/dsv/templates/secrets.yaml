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
{{- $authority := (lookup "v1" "Secret" .Release.Namespace (printf "%s-ca" $name)).data }}
{{- /* A certificate that lacks a name is replaced. In DER, a name follows its length. */}}
{{- if $kept }}
  {{- $der := regexReplaceAll "-----[A-Z ]+-----|\\s" (get $kept "tls.crt" | b64dec) "" | b64dec }}
  {{- $second := .Values.coordinator.standby | ternary (list (printf "%s-coordinator-2" $name)) list }}
  {{- range concat .Values.tls.extraNames $second }}
    {{- if not (contains (printf "%c%s" (len .) .) $der) }}{{ $kept = dict }}{{ end }}
  {{- end }}
{{- end }}
{{- if not $kept }}
  {{- $ca := "" }}
  {{- if $authority }}
    {{- $ca = buildCustomCert (get $authority "ca.crt") (get $authority "ca.key") }}
  {{- else }}
    {{- $ca = genCA (printf "%s-ca" $name) 3650 }}
    {{- $authority = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) }}
  {{- end }}
  {{- $host := printf "%s-coordinator" $name }}
  {{- $names := prepend .Values.tls.extraNames "localhost" }}
  {{- range list $host (printf "%s-2" $host) }}
    {{- $qualified := printf "%s.%s" . $.Release.Namespace }}
    {{- $names = concat $names (list . $qualified (printf "%s.svc" $qualified)) }}
  {{- end }}
  {{- $certificate := genSignedCert $host (list "127.0.0.1") $names 3650 $ca }}
  {{- $kept = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "dsv.tlsSecret" . }}
  labels: {{- include "dsv.labels" (list . "tls") | nindent 4 }}
data:
  {{- toYaml $kept | nindent 2 }}
{{- with $authority }}
---
# No pod mounts it. It signs later certificates, so that clients keep the CA that they have.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-ca
  labels: {{- include "dsv.labels" (list $ "tls") | nindent 4 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
