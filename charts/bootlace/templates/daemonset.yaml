{{- include "bootlace.validate" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bootlace
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bootlace
  {{- with int .Values.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  updateStrategy:
    {{- ternary (pick .Values.updateStrategy "type") .Values.updateStrategy (eq .Values.updateStrategy.type "OnDelete") | toYaml | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (include "bootlace.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    # Nothing here may need the pod's or the node's address, a Service or cluster DNS: a node that waits
    # for a cloud controller has none of them.
    spec:
      serviceAccountName: bootlace
      {{- include "bootlace.podSpec" . | nindent 6 }}
      hostPID: true
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "bootlace.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/bin/bootlace]
          args: [agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: BOOTLACE_SETTINGS
              value: {{ include "bootlace.settings" . | quote }}
            {{- if eq (toString .Values.logFormat) "json" }}
            - {name: BOOTLACE_LOG_FORMAT, value: json}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            privileged: true
            runAsUser: 0
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ int .Values.healthPort }}, path: /readyz}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 3
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ int .Values.healthPort }}, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # For local commands under `kubectl exec`. The agent itself enters the host's mount namespace.
            - {name: run, mountPath: /run/bootlace}
            {{- include "bootlace.bgpSecretMounts" . | indent 12 }}
      volumes:
        - name: run
          hostPath: {path: /run/bootlace, type: DirectoryOrCreate}
        {{- include "bootlace.bgpSecretVolumes" . | indent 8 }}
