{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{- include "headrace.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "headrace.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: openai
      interval: 15s
      {{- if .Values.apiKey.secretName }}
      authorization:
        credentials:
          name: {{ toJson .Values.apiKey.secretName }}
          key: {{ toJson .Values.apiKey.secretKey }}
      {{- end }}
{{- end }}
