{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "autoscaling.minReplicas is %v; give at most maxReplicas, %v" .minReplicas .maxReplicas) }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "headrace.name" $ }}
  labels: {{- include "headrace.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "headrace.name" $ }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: headrace_requests_waiting}
        target: {type: AverageValue, averageValue: {{ int .waitingPerReplica | quote }}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownAfterSeconds }}
      # One at a time: with no queue, the metric asks for the fewest replicas at once.
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
