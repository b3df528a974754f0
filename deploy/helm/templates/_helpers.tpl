{{- define "headrace.name" -}}
{{ ternary .Release.Name (printf "%s-headrace" .Release.Name) (contains "headrace" .Release.Name) }}
{{- end }}

{{- define "headrace.selector" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "headrace.labels" -}}
{{ include "headrace.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "headrace.probe" -}}
httpGet: {path: /health, port: openai}
timeoutSeconds: 12
{{- end }}
