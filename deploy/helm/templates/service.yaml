apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{- include "headrace.labels" . | nindent 4 }}
spec:
  selector: {{- include "headrace.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: openai, port: 8080, targetPort: openai, appProtocol: http}
