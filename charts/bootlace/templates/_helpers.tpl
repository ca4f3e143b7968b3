{{/* Bootlace's own win over commonLabels, since selectors and commands go by them. */}}
{{- define "bootlace.labels" -}}
{{- $own := dict "app.kubernetes.io/name" "bootlace" "app.kubernetes.io/instance" .Release.Name "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge $own (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "bootlace.image" -}}
{{- $name := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- compact (list $name .Values.image.digest) | join "@" | quote }}
{{- end }}

{{/* What the agent's pod and the VIP's share. `helm upgrade --reuse-values` gives a new value no default. */}}
{{- define "bootlace.podSpec" -}}
priorityClassName: {{ .Values.priorityClassName | default "system-node-critical" | quote }}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
terminationGracePeriodSeconds: 5
tolerations: {{ ternary .Values.tolerations (list (dict "operator" "Exists")) (hasKey .Values "tolerations") | toJson }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "bootlace.vipLabels" -}}
{{- set (include "bootlace.labels" . | fromYaml) "app.kubernetes.io/name" "bootlace-vip" | toYaml }}
{{- end }}

{{/* The values that agents follow without a restart. The keys are those of LIVE_KEYS in the model crate. */}}
{{- define "bootlace.liveValues" -}}
{{- $live := pick .Values "MTU" "autoDirectNodeRoutes" "bgp" "enableIPv4Masquerade" "enableIPv6Masquerade" "externalIPs" "ipam" "ipv4NativeRoutingCIDR" "ipv6NativeRoutingCIDR" "loadBalancer" "logLevel" "policyAuditMode" "serviceCIDR" "socketLB" }}
{{- set $live "vip" (pick (.Values.vip | default dict) "address") | toJson }}
{{- end }}

{{/* The values that an agent reads once: all but the live ones, and those that only shape the manifests. */}}
{{- define "bootlace.settings" -}}
{{- $values := omit (deepCopy .Values) "global" "crds" "image" "imagePullSecrets" "admissionPolicy" "prometheus" "dashboards" "resources" "nodeSelector" "podAnnotations" "updateStrategy" "commonLabels" "podLabels" "tolerations" "affinity" "priorityClassName" "extraEnv" "minReadySeconds" "logFormat" }}
{{- $_ := unset $values.hubble.metrics "serviceMonitor" }}
{{- range include "bootlace.liveValues" . | fromJson | keys }}
{{- $_ := unset $values . }}
{{- end }}
{{- set $values "settingsConfigMap" "bootlace-settings" | toJson }}
{{- end }}

{{/* The Secrets of bgp.peers, one to a line. */}}
{{- define "bootlace.bgpSecrets" -}}
{{- $names := list }}
{{- range (.Values.bgp | default dict).peers }}{{ $names = append $names .passwordSecret }}{{ end }}
{{- compact $names | uniq | sortAlpha | join "\n" }}
{{- end }}

{{- define "bootlace.bgpSecretMounts" -}}
{{- range $number, $name := include "bootlace.bgpSecrets" . | splitList "\n" | compact }}
- {name: bgp-{{ $number }}, mountPath: /etc/bootlace/bgp/{{ $name }}, readOnly: true}
{{- end }}
{{- end }}

{{/* A missing Secret keeps one session down, and not the pod. */}}
{{- define "bootlace.bgpSecretVolumes" -}}
{{- range $number, $name := include "bootlace.bgpSecrets" . | splitList "\n" | compact }}
- {name: bgp-{{ $number }}, secret: {secretName: {{ quote $name }}, optional: true, defaultMode: 256}}
{{- end }}
{{- end }}

{{/* The VIP's flags for those of bgp.peers that are of its family. */}}
{{- define "bootlace.vipRouters" -}}
{{- range (.Values.bgp | default dict).peers }}
{{- if eq (contains ":" .address) (contains ":" $.Values.vip.address) }}
- "--bgp-peer={{ .address }},asn={{ int64 .asn }}
{{- with .port }},port={{ . }}{{ end }}
{{- with .holdTime }},hold-time={{ . }}{{ end }}
{{- with .ebgpMultihop }},multihop={{ ternary 255 . (kindIs "bool" .) }}{{ end }}
{{- with .passwordSecret }},password-file=/etc/bootlace/bgp/{{ . }}/password{{ end }}"
{{- end }}
{{- end }}
{{- end }}

{{/* An address with all its digits, so that two of one family compare as strings. */}}
{{- define "bootlace.paddedAddress" -}}
{{- if contains ":" . }}
{{- $halves := splitList "::" (lower .) }}
{{- $groups := compact (splitList ":" (first $halves)) }}
{{- $tail := ternary (compact (splitList ":" (last $halves))) list (gt (len $halves) 1) }}
{{- range until (int (max 0 (sub 8 (add (len $groups) (len $tail))))) }}{{ $groups = append $groups "0" }}{{ end }}
{{- range concat $groups $tail }}{{ printf "%04s" . }}{{ end }}
{{- else }}
{{- range splitList "." . }}{{ printf "%03s" . }}{{ end }}
{{- end }}
{{- end }}

{{/* Mistakes that the schema cannot put into words. An agent would report them, and keep its last good value. */}}
{{- define "bootlace.validate" -}}
{{- if and .Values.autoDirectNodeRoutes (ne .Values.routingMode "native") }}
{{- fail "autoDirectNodeRoutes needs routingMode: native; set that, or turn it off" }}
{{- end }}
{{- if and (int .Values.MTU) (lt (int .Values.MTU) 576) }}
{{- fail "MTU is too small; use 576 to 65535, or 0 to take it from the routes" }}
{{- end }}
{{- if gt (int .Values.k8sServicePort) 65535 }}
{{- fail "k8sServicePort must be between 1 and 65535" }}
{{- end }}
{{- range .Values.vip.peers }}
{{- if or (not $.Values.vip.address) (eq . $.Values.vip.address) (ne (contains ":" .) (contains ":" $.Values.vip.address)) }}
{{- fail (printf "vip.peers has %s; set vip.address, and list the nodes' own addresses of its family" .) }}
{{- end }}
{{- end }}
{{- if and .Values.hubble.metrics.serviceMonitor.enabled (not (and .Values.hubble.enabled .Values.hubble.metrics.enabled)) }}
{{- fail "hubble.metrics.serviceMonitor has no metrics to scrape; keep hubble.enabled on, and list some in hubble.metrics.enabled" }}
{{- end }}
{{- $bgp := .Values.bgp | default dict }}
{{- if and $bgp.peers (not $bgp.localASN) }}
{{- fail "bgp.peers needs bgp.localASN; set it to the nodes' own AS number" }}
{{- end }}
{{- if and .Values.vip.address (eq (.Values.vip.announce | default "l2") "bgp") (not (include "bootlace.vipRouters" .)) }}
{{- fail "vip.announce is bgp; give bgp.peers a router of the VIP's address family" }}
{{- end }}
{{- $spans := list }}
{{- range .Values.loadBalancer.pools }}
{{- $pool := ternary . (dict "addresses" .) (kindIs "map" .) }}
{{- $spans = concat $spans (ternary $pool.addresses (list $pool.addresses) (kindIs "slice" $pool.addresses)) }}
{{- if and (ne ($pool.announce | default "l2") "l2") (not $bgp.peers) }}
{{- fail "loadBalancer.pools has a pool to announce by BGP; set bgp.localASN and bgp.peers" }}
{{- end }}
{{- end }}
{{- range $spans }}
{{- $ends := splitList "-" (nospace .) }}
{{- $isMixed := and (contains ":" .) (contains "." .) }}
{{- if and (not $isMixed) (gt (include "bootlace.paddedAddress" (first $ends)) (include "bootlace.paddedAddress" (last $ends))) }}
{{- fail (printf "loadBalancer.pools has %s, which runs backwards; write the lower address first" .) }}
{{- end }}
{{- if regexMatch `(?i)(^|-)((127|169\.254|22[4-9]|23[0-9])\.|0\.0\.0\.0|255\.255\.255\.255|(ff[0-9a-f]|fe[89ab])[0-9a-f]:|::1?($|/|-))` (nospace .) }}
{{- fail (printf "loadBalancer.pools has %s; give free unicast addresses of the nodes' network" .) }}
{{- end }}
{{- end }}
{{- range .Values.encryption.podCIDRs }}
{{- if lt (int (base .)) 8 }}
{{- fail (printf "encryption.podCIDRs has %s, which would cut the nodes off; give the pods' ranges alone" .) }}
{{- end }}
{{- end }}
{{- $seen := dict }}
{{- range .Values.ipam.pool }}
{{- $family := ternary "6" "4" (contains ":" .) }}
{{- if hasKey $seen $family }}
{{- fail (printf "ipam.pool has two IPv%s ranges; give one for each family" $family) }}
{{- end }}
{{- $_ := set $seen $family . }}
{{- $key := printf "ipv%sMaskSize" $family }}
{{- if lt (int (get $.Values.ipam $key)) (int (base .)) }}
{{- fail (printf "ipam.pool %s is smaller than one pod CIDR; widen it, or raise ipam.%s" . $key) }}
{{- end }}
{{- end }}
{{- end }}

{{/* CEL for the keys in which two maps differ. Takes a list of the two. */}}
{{- define "bootlace.changedKeys" -}}
{{- $new := first . }}{{ $old := last . -}}
dyn({{ $new }}).filter(k, !(k in dyn({{ $old }})) || dyn({{ $new }})[k] != dyn({{ $old }})[k]) + dyn({{ $old }}).filter(k, !(k in dyn({{ $new }})))
{{- end }}
