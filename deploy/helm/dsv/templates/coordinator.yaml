{{- $name := printf "%s-coordinator" (include "dsv.name" .) }}
{{- $role := list . "coordinator" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {{- include "dsv.selector" $role | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: https, port: 7471, targetPort: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
spec:
  # One process owns the database. Training goes on while it restarts.
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "dsv.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsv.labels" $role | nindent 8 }}
    spec:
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
            - --state-dir=/var/lib/dsv
            - --root={{ .Values.storage.mountPath }}
            - --runs-dir={{ .Values.storage.mountPath }}/runs
            - --listen=0.0.0.0:7470
            - --http-listen=0.0.0.0:7471
            - --tokens-file=/etc/dsv/tokens/tokens
            - --tls-cert=/etc/dsv/tls/tls.crt
            - --tls-key=/etc/dsv/tls/tls.key
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ . | quote }}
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
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            {{- include "dsv.mounts" . | nindent 12 }}
            - {name: state, mountPath: /var/lib/dsv}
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
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.state.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.coordinator.state.size | quote }}}
