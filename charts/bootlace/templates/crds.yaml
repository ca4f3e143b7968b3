{{- /*
The agents read each field themselves, and name a mistake in an Event and in `bootlace status`. So these schemas keep
all that is written: a field that the API server pruned could turn a narrow rule into a wide one.
*/}}
{{- $wanted := list }}
{{- $values := .Values.crds | default dict }}
{{- if $values.cilium }}
{{- $cilium := dict "group" "cilium.io" "versions" (list "v2") }}
{{- $wanted = append $wanted (merge (dict "kind" "CiliumNetworkPolicy" "plural" "ciliumnetworkpolicies" "short" "cnp" "scope" "Namespaced") $cilium) }}
{{- $wanted = append $wanted (merge (dict "kind" "CiliumClusterwideNetworkPolicy" "plural" "ciliumclusterwidenetworkpolicies" "short" "ccnp") $cilium) }}
{{- $wanted = append $wanted (merge (dict "kind" "CiliumCIDRGroup" "plural" "ciliumcidrgroups" "short" "ccg" "versions" (list "v2" "v2alpha1")) $cilium) }}
{{- end }}
{{- if $values.clusterNetworkPolicy }}
{{- $wanted = append $wanted (dict "group" "policy.networking.k8s.io" "kind" "ClusterNetworkPolicy" "plural" "clusternetworkpolicies" "versions" (list "v1alpha2" "v1beta1")) }}
{{- end }}
{{- range $crd := $wanted }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ .plural }}.{{ .group }}
  labels:
    {{- include "bootlace.labels" $ | nindent 4 }}
  annotations:
    # Deleting a CRD deletes every policy of its kind.
    helm.sh/resource-policy: keep
    {{- if hasSuffix "k8s.io" .group }}
    api-approved.kubernetes.io: unapproved, a schema of Bootlace's own for an approved API
    {{- end }}
spec:
  group: {{ .group }}
  scope: {{ .scope | default "Cluster" }}
  names:
    kind: {{ .kind }}
    plural: {{ .plural }}
    {{- with .short }}
    shortNames: [{{ . }}]
    {{- end }}
  versions:
    {{- range $position, $version := .versions }}
    - name: {{ $version }}
      served: true
      storage: {{ eq $position 0 }}
      schema:
        openAPIV3Schema:
          type: object
          x-kubernetes-preserve-unknown-fields: true
          {{- if eq $crd.kind "ClusterNetworkPolicy" }}
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [tier, priority, subject]
              properties:
                tier: {type: string, enum: [Admin, Baseline]}
                priority: {type: integer, minimum: 0, maximum: 1000}
                subject: {type: object, x-kubernetes-preserve-unknown-fields: true, minProperties: 1, maxProperties: 1}
          {{- else if hasSuffix "Policy" $crd.kind }}
          properties:
            spec: &spec
              type: object
              x-kubernetes-preserve-unknown-fields: true
              oneOf: [{required: [endpointSelector]}, {required: [nodeSelector]}]
              properties:
                endpointSelector: {type: object, x-kubernetes-preserve-unknown-fields: true}
                nodeSelector: {type: object, x-kubernetes-preserve-unknown-fields: true}
            specs: {type: array, items: *spec}
          {{- end }}
    {{- end }}
{{- end }}
