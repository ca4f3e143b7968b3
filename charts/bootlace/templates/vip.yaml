{{- with .Values.vip }}
{{- if .address -}}
{{- $byBgp := eq (.announce | default "l2") "bgp" -}}
# Apart from the agent, so that neither one's restart or failure touches the other.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bootlace-vip
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "bootlace.vipLabels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bootlace-vip
      # Keeps this DaemonSet from adopting the static pod's mirror.
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  # A replaced process has heard the holder before the next one is stopped.
  minReadySeconds: 3
  template:
    metadata:
      labels:
        {{- merge (include "bootlace.vipLabels" $ | fromYaml) ($.Values.podLabels | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "bootlace.podSpec" $ | nindent 6 }}
      {{- if .nodeSelector }}
      nodeSelector: {{ toJson .nodeSelector }}
      {{- else }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      {{- end }}
      containers:
        - name: vip
          image: {{ include "bootlace.image" $ }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [/usr/bin/bootlace]
          args:
            - vip
            - --needs-api-server
            - {{ print "--address=" .address | quote }}
            {{- with .interface }}
            - {{ print "--interface=" . | quote }}
            {{- end }}
            {{- with int .routerId }}
            - "--router-id={{ . }}"
            {{- end }}
            {{- range .peers }}
            - {{ print "--peer=" . | quote }}
            {{- end }}
            {{- if .balance }}
            - --balance
            {{- end }}
            {{- if $byBgp }}
            - "--bgp-asn={{ int64 $.Values.bgp.localASN }}"
            {{- include "bootlace.vipRouters" $ | indent 12 }}
            {{- end }}
            - "--health=https://127.0.0.1:{{ int .apiServerPort }}/readyz?exclude=etcd&exclude=etcd-readiness"
          {{- if eq (toString $.Values.logFormat) "json" }}
          env:
            - {name: BOOTLACE_LOG_FORMAT, value: json}
          {{- end }}
          resources: {{ .resources | default (dict "requests" (dict "cpu" "100m" "memory" "32Mi")) | toJson }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # A confined container may not write its report to the host's /run.
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: reports, mountPath: /run/bootlace/vip}
            {{- if $byBgp }}{{ include "bootlace.bgpSecretMounts" $ | indent 12 }}{{ end }}
      volumes:
        - name: reports
          hostPath: {path: /run/bootlace/vip, type: DirectoryOrCreate}
        {{- if $byBgp }}{{ include "bootlace.bgpSecretVolumes" $ | indent 8 }}{{ end }}
{{- end }}
{{- end }}
