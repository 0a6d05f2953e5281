{{- $name := printf "%s-coordinator" (include "dsv.name" .) }}
{{- $role := list . "coordinator" }}
{{- $postgres := .Values.coordinator.postgres.existingSecret }}
{{- $claim := printf "state-%s-0" $name }}
{{- if and .Values.coordinator.standby (not $postgres) }}
  {{- fail "coordinator.standby needs coordinator.postgres.existingSecret" }}
{{- end }}
{{- /*
Each coordinator has a Deployment and a Service of its own, and workers and clients name them both.
Behind one Service the standby would have to stay unready, and `helm upgrade --wait` would fail.
*/}}
{{- range $component := include "dsv.coordinators" . | fromJsonArray }}
{{- $name := printf "%s-%s" (include "dsv.name" $) $component }}
{{- $own := list $ $component }}
{{- with $ }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {{- include "dsv.selector" $own | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: https, port: 7471, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
spec:
  replicas: 1
  # The old pod must leave first, since it may hold the database. Training continues meanwhile.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
  selector:
    matchLabels: {{- include "dsv.selector" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsv.labels" $own | nindent 8 }}
      annotations:
        # The certificate is read at the start.
        dsv/tls-names: {{ toJson .Values.tls.extraNames | sha256sum | quote }}
    spec:
      {{- if .Values.coordinator.standby }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {{- include "dsv.coordinatorPods" . | nindent 12 }}
      {{- end }}
      {{- include "dsv.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
      tolerations: {{ toJson .Values.coordinator.tolerations }}
      containers:
        - name: coordinator
          {{- include "dsv.image" $role | nindent 10 }}
          {{- include "dsv.containerSecurity" list | nindent 10 }}
          resources: {{ toJson .Values.coordinator.resources }}
          command: [dsv-coordinator]
          args:
            {{- if not $postgres }}
            - --state-dir=/var/lib/dsv
            {{- end }}
            - --root={{ .Values.storage.mountPath }}
            - --runs-dir={{ .Values.storage.mountPath }}/runs
            - --listen=[::]:7470
            - --http-listen=[::]:7471
            - --keep-ended-days={{ .Values.coordinator.keepEndedDays }}
            - --tokens-file=/etc/dsv/tokens/tokens
            - --tls-cert=/etc/dsv/tls/tls.crt
            - --tls-key=/etc/dsv/tls/tls.key
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          {{- with $postgres }}
          env:
            - {name: DSV_DATABASE, valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: url}}}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: https, containerPort: 7471}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            # Only the leader passes /readyz.
            httpGet: {path: {{ .Values.coordinator.standby | ternary "/healthz" "/readyz" }}, port: https, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 2
          volumeMounts:
            {{- include "dsv.mounts" . | nindent 12 }}
            {{- if not $postgres }}
            - {name: state, mountPath: /var/lib/dsv}
            {{- end }}
            - {name: tokens, mountPath: /etc/dsv/tokens, readOnly: true}
            - {name: tls, mountPath: /etc/dsv/tls, readOnly: true}
      volumes:
        {{- include "dsv.volumes" . | nindent 8 }}
        - name: tokens
          secret:
            secretName: {{ include "dsv.tokensSecret" . }}
            defaultMode: 0440
            items: [{key: tokens, path: tokens}]
        - name: tls
          secret:
            secretName: {{ include "dsv.tlsSecret" . }}
            defaultMode: 0440
        {{- if not $postgres }}
        - name: state
          persistentVolumeClaim: {claimName: {{ $claim }}}
        {{- end }}
{{- end }}
{{- end }}
{{- $found := lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim }}
{{- /* A claim that Helm did not make is used as it is, since Helm would refuse to own it. */}}
{{- if and (not $postgres) (or (not $found) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found)) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.coordinator.state.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.coordinator.state.size | quote }}}
{{- end }}
