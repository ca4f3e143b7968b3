apiVersion: v1
kind: ServiceAccount
metadata:
  name: bootlace
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootlace
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumcidrgroups, ciliumclusterwidenetworkpolicies, ciliumnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  # To say that they are not enforced.
  - apiGroups: [crd.projectcalico.org]
    resources: [globalnetworkpolicies, networkpolicies]
    verbs: [list, watch]
  # To notice a kind of policy that is installed later.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  # The node's underlay address and pod CIDRs, and its NetworkUnavailable condition.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Its own warnings, and the kubelet's reason why a pod's sandbox does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  {{- if .Values.ipam.pool }}
  # spec.podCIDRs.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if .Values.loadBalancer.pools }}
  # A LoadBalancer Service's addresses.
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bootlace
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
rules:
  # The report that `bootlace status` reads.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [bootlace-settings]
    verbs: [list, watch]
  {{- if or .Values.ipam.pool .Values.loadBalancer.pools }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [bootlace-addresses]
    verbs: [get, create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [bootlace-addresses]
    verbs: [get, create, patch]
  {{- end }}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: bootlace
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "bootlace.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: bootlace}
subjects:
  - {kind: ServiceAccount, name: bootlace, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
# Where kubeadm keeps the range of all pods' addresses.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bootlace-kubeadm-config
  namespace: kube-system
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bootlace-kubeadm-config
  namespace: kube-system
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bootlace-kubeadm-config}
subjects:
  - {kind: ServiceAccount, name: bootlace, namespace: {{ .Release.Namespace | quote }}}
