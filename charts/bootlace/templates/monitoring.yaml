{{- /* For the Prometheus Operator, whose resource definitions must be in the cluster first. */}}
{{- $agent := dict "name" "agent" "port" .Values.healthPort "monitor" .Values.prometheus.serviceMonitor }}
{{- $hubble := dict "name" "hubble" "port" .Values.hubble.metrics.port "monitor" .Values.hubble.metrics.serviceMonitor }}
{{- range list $agent $hubble }}
{{- if .monitor.enabled }}
---
# Headless, so that scraping needs nothing of the network that it watches.
apiVersion: v1
kind: Service
metadata:
  name: bootlace-{{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "bootlace.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ .name }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: bootlace
  ports:
    - {name: metrics, port: {{ int .port }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: bootlace-{{ .name }}
  namespace: {{ $.Values.prometheus.serviceMonitor.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge (dict) .monitor.labels (include "bootlace.labels" $ | fromYaml) | toYaml | nindent 4 }}
  {{- with .monitor.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  namespaceSelector:
    matchNames: [{{ $.Release.Namespace | quote }}]
  selector:
    matchLabels:
      app.kubernetes.io/name: bootlace
      app.kubernetes.io/component: {{ .name }}
  endpoints:
    - port: metrics
      interval: {{ .monitor.interval | quote }}
      honorLabels: true
      relabelings:
        {{- $node := dict "action" "replace" "sourceLabels" (list "__meta_kubernetes_pod_node_name") "targetLabel" "node" }}
        {{- prepend .monitor.relabelings $node | toYaml | nindent 8 }}
      {{- with .monitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
{{- with .Values.prometheus.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: bootlace
  namespace: {{ $.Values.prometheus.serviceMonitor.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge (dict) .labels (include "bootlace.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- $.Files.Get "alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- /* For Grafana's sidecar, which loads the ConfigMaps that have its label. */}}
{{- with .Values.dashboards }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: bootlace-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels:
    {{- /* `helm upgrade --reuse-values` gives no defaults. */}}
    {{- $label := dict (.label | default "grafana_dashboard") (.labelValue | default "1" | toString) }}
    {{- merge $label (include "bootlace.labels" $ | fromYaml) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  bootlace.json: |
    {{- $.Files.Get "dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
