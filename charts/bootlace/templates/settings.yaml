# The values that agents follow without a restart. Each is JSON, or a bare string.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bootlace-settings
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
data:
  {{- range $key, $value := include "bootlace.liveValues" . | fromJson }}
  {{ $key }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
  {{- end }}
