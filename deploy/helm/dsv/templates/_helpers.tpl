{{/* Short enough that the names made from it fit in 63 characters. */}}
{{- define "dsv.name" -}}
{{- $name := contains "dsv" .Release.Name | ternary .Release.Name (printf "%s-dsv" .Release.Name) -}}
{{- $name | trunc 38 | trimSuffix "-" -}}
{{- end }}

{{- define "dsv.tokensSecret" -}}
{{- .Values.tokens.existingSecret | default (printf "%s-tokens" (include "dsv.name" .)) -}}
{{- end }}

{{- define "dsv.tlsSecret" -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "dsv.name" .)) -}}
{{- end }}

{{/* Takes (list $ COMPONENT), as dsv.labels and dsv.image do. */}}
{{- define "dsv.selector" -}}
app.kubernetes.io/name: dsv
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The components that run a coordinator, as a JSON list. */}}
{{- define "dsv.coordinators" -}}
{{- .Values.coordinator.standby | ternary (list "coordinator" "coordinator-2") (list "coordinator") | toJson -}}
{{- end }}

{{- define "dsv.coordinatorPods" -}}
matchLabels: {{ omit (include "dsv.selector" (list . "") | fromYaml) "app.kubernetes.io/component" | toJson }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ include "dsv.coordinators" . }}}
{{- end }}

{{- define "dsv.labels" -}}
{{ include "dsv.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "dsv.image" -}}
{{- $images := (first .).Values.images -}}
image: {{ printf "%s:%s" (get $images (last .)) ($images.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $images.pullPolicy }}
{{- end }}

{{- define "dsv.pod" -}}
automountServiceAccountToken: false
# A Service's variables could be taken for settings, which also start with DSV_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int64 .Values.user }}
  runAsGroup: {{ int64 .Values.group }}
  fsGroup: {{ int64 .Values.group }}
  fsGroupChangePolicy: OnRootMismatch
  {{- with .Values.supplementalGroups }}
  supplementalGroups: {{ toJson . }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "dsv.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Takes (list RESOURCES DEVICES). A device's request must equal its limit. */}}
{{- define "dsv.resources" -}}
{{- $resources := deepCopy (first .) -}}
{{- range $name, $count := last . -}}
  {{- if $count -}}
    {{- $devices := dict "requests" (dict $name $count) "limits" (dict $name $count) -}}
    {{- $resources = mergeOverwrite $resources $devices -}}
  {{- end -}}
{{- end -}}
resources: {{ toJson $resources }}
{{- end }}

{{- define "dsv.volumes" -}}
- name: storage
  persistentVolumeClaim:
    claimName: {{ .Values.storage.existingClaim | default (printf "%s-storage" (include "dsv.name" .)) }}
- {name: tmp, emptyDir: {}}
{{- end }}

{{- define "dsv.mounts" -}}
- {name: storage, mountPath: {{ .Values.storage.mountPath | quote }}}
- {name: tmp, mountPath: /tmp}
{{- end }}

{{/* Python's libraries want a writable home, and a name for a user whom the image may not know. */}}
{{- define "dsv.pythonEnvironment" -}}
- {name: HOME, value: /tmp}
- {name: USER, value: dsv}
- {name: HF_HOME, value: {{ printf "%s/.cache/huggingface" .Values.storage.mountPath | quote }}}
{{- end }}

{{- define "dsv.secretEnvironment" -}}
envFrom: [{{ range .Values.environmentSecrets }}{secretRef: {name: {{ . | quote }}}}, {{ end }}]
{{- end }}
