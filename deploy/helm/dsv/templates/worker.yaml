{{- $name := printf "%s-worker" (include "dsv.name" .) }}
{{- $role := list . "worker" }}
{{- $worker := .Values.worker }}
{{- $coordinators := list }}
{{- range include "dsv.coordinators" . | fromJsonArray }}
  {{- $coordinators = append $coordinators (printf "%s-%s:7470" (include "dsv.name" $) .) }}
{{- end }}
{{- $devices := dict $worker.gpuResource $worker.gpus }}
{{- if $worker.rdma.enabled }}
  {{- $devices = set $devices $worker.rdma.resource $worker.rdma.count }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "dsv.selector" $role | nindent 4 }}
  ports:
    - {name: metrics, port: 7472, targetPort: metrics}
---
# A Deployment replaces the pod of a node that has died; a StatefulSet would wait for a person.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "dsv.labels" $role | nindent 4 }}
spec:
  replicas: {{ int64 $worker.replicas }}
  # All at once, so that an upgrade costs each job one checkpoint. No GPU is spare for a surge.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
  selector:
    matchLabels: {{- include "dsv.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "dsv.labels" $role | nindent 8 }}
      annotations: {{ toJson $worker.podAnnotations }}
    spec:
      {{- include "dsv.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ int64 $worker.graceSeconds }}
      {{- with $worker.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      nodeSelector: {{ toJson $worker.nodeSelector }}
      tolerations: {{ toJson $worker.tolerations }}
      affinity: {{ toJson $worker.affinity }}
      containers:
        - name: worker
          {{- include "dsv.image" $role | nindent 10 }}
          {{- include "dsv.resources" (list $worker.resources $devices) | nindent 10 }}
          {{- if $worker.rdma.enabled }}
          # Kubernetes gives added capabilities only to root, so root hands this one down.
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [IPC_LOCK, SETUID]}
          command:
            - setpriv
            - --reuid={{ int64 .Values.user }}
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - dsv-worker
          {{- else }}
          {{- include "dsv.containerSecurity" list | nindent 10 }}
          command: [dsv-worker]
          {{- end }}
          args:
            - --coordinator={{ join "," $coordinators }}
            - --worker-id=$(POD_NAME)
            - --address=$(POD_IP)
            {{- if $worker.gpus }}
            - --device=gpu
            {{- else }}
            - --device=cpu
            - --cpu-slots={{ int64 $worker.cpuSlots }}
            {{- end }}
            {{- if $worker.allowPrograms }}
            - --allow-programs
            {{- else }}
            - --token-file=/etc/dsv/tokens/worker-token
            {{- end }}
            - --tls-ca=/etc/dsv/tls/ca.crt
            # Metrics and probes alone; the NetworkPolicy says who may read them.
            - --http-listen=[::]:7472
            - --http-insecure
            - --grace-seconds={{ sub $worker.graceSeconds 10 }}
            - --log-format={{ .Values.logFormat }}
            {{- range $worker.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          {{- include "dsv.secretEnvironment" . | nindent 10 }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if $worker.allowPrograms }}
            # Programs run as the worker's user, so they could read a mounted token.
            - name: DSV_WORKER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "dsv.tokensSecret" . }}, key: worker-token}
            {{- end }}
            {{- include "dsv.pythonEnvironment" . | nindent 12 }}
            {{- range $variable, $value := $worker.env }}
            - {name: {{ $variable | quote }}, value: {{ $value | quote }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 7472}
          # /healthz does not depend on the coordinator, whose absence must not end training.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          volumeMounts:
            {{- include "dsv.mounts" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- if not $worker.allowPrograms }}
            - {name: token, mountPath: /etc/dsv/tokens, readOnly: true}
            {{- end }}
            - {name: ca, mountPath: /etc/dsv/tls, readOnly: true}
      volumes:
        {{- include "dsv.volumes" . | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $worker.sharedMemory | quote }}}
        - name: token
          secret:
            secretName: {{ include "dsv.tokensSecret" . }}
            defaultMode: 0440
            items: [{key: worker-token, path: worker-token}]
        - name: ca
          secret:
            secretName: {{ include "dsv.tlsSecret" . }}
            items: [{key: ca.crt, path: ca.crt}]
