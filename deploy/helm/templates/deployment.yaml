{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int .Values.tensorParallelSize))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{- include "headrace.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy: {{- toYaml .Values.strategy | nindent 4 }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "headrace.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "headrace.labels" . | nindent 8 }}
      {{- if not (or .Values.apiKey.secretName .Values.podMonitor.enabled) }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
      {{- end }}
    spec:
      # Or a Service named headrace-grpc would set HEADRACE_GRPC_PORT, which is an option.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before SIGTERM counts toward it.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: headrace
          image: {{ required "image is empty; build the Dockerfile, push it, and give --set image=NAME:TAG" .Values.image | toJson }}
          args:
            - serve
            - {{ toJson .Values.model }}
            - --device={{ ternary "cuda" "cpu" .Values.gpu }}
            - --drain-seconds={{ int .Values.drainSeconds }}
            # Kubernetes restarts it, and keeps the count.
            - --max-restarts=0
            {{- if gt (int .Values.tensorParallelSize) 1 }}
            - --tensor-parallel-size={{ int .Values.tensorParallelSize }}
            {{- end }}
            {{- range .Values.args }}
            - {{ toJson . }}
            {{- end }}
          {{- if or .Values.apiKey.secretName .Values.env }}
          env:
            {{- if .Values.apiKey.secretName }}
            - name: HEADRACE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ toJson .Values.apiKey.secretName }}
                  key: {{ toJson .Values.apiKey.secretKey }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: openai, containerPort: 8080}
          startupProbe: {{- include "headrace.probe" . | nindent 12 }}
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          readinessProbe: {{- include "headrace.probe" . | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe: {{- include "headrace.probe" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            # After SIGTERM it refuses new requests, so first the Service must stop sending them.
            preStop:
              exec:
                command: [sleep, "5"]
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: temporary, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          {{- .Values.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: temporary
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ toJson .Values.sharedMemory }}}
