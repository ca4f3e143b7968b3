{{- /* The version decides, as `helm template` does not know a cluster's APIs. */ -}}
{{- if and .Values.admissionPolicy.enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bootlace
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status, pods/status, services/status]
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:bootlace'
  variables:
    - name: isPod
      expression: request.resource.resource == 'pods'
    - name: isService
      expression: request.resource.resource == 'services'
    - name: isNodeStatus
      expression: request.resource.resource == 'nodes' && request.?subResource.orValue('') == 'status'
    - name: isNodeSpec
      expression: request.resource.resource == 'nodes' && !variables.isNodeStatus
    - name: ownCondition
      expression: "variables.isService ? 'bootlace.io/AddressAssigned' : 'NetworkUnavailable'"
    - name: tokenPod
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([])
    - name: tokenNode
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: annotations
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: dyn(oldObject).metadata.?annotations.orValue({})
    - name: changedAnnotations
      expression: {{ include "bootlace.changedKeys" (list "variables.annotations" "variables.oldAnnotations") | quote }}
    {{- range list "metadata" "spec" "status" }}
    - name: changed{{ title . }}
      expression: {{ include "bootlace.changedKeys" (list (print "object." .) (print "oldObject." .)) | quote }}
    {{- end }}
  validations:
    - message: A Bootlace agent may write only to its own Pod.
      reason: Forbidden
      expression: "!variables.isPod || request.name in variables.tokenPod"
    - message: A Bootlace agent may write only to its own Node.
      reason: Forbidden
      expression: >-
        !variables.isNodeStatus || request.name in variables.tokenNode
        {{- if semverCompare "<1.32.0-0" .Capabilities.KubeVersion.Version }}
        {{- /* Before 1.32 a feature gate can keep the node's name out of tokens. */}}
        || size(variables.tokenNode) == 0 && size(variables.tokenPod) > 0
        {{- end }}
    - message: A Bootlace agent may change no metadata but its own annotations.
      reason: Forbidden
      expression: >-
        variables.changedMetadata.all(k, k in ['annotations', 'managedFields', 'resourceVersion', 'generation'])
        && variables.changedAnnotations.all(k,
          variables.isPod && k == 'bootlace.io/report'
          || variables.isNodeStatus
            && k in ['bootlace.io/underlay', 'bootlace.io/pod-blocks', 'bootlace.io/wireguard-key',
              'bootlace.io/wireguard-port', 'bootlace.io/wireguard-optional', 'bootlace.io/pool-links'])
    - message: A Bootlace agent may change nothing in a spec but a Node's podCIDRs.
      reason: Forbidden
      expression: variables.changedSpec.all(k, variables.isNodeSpec && k in ['podCIDR', 'podCIDRs'])
    - message: A Bootlace agent may change nothing in a status but its own condition and a Service's addresses.
      reason: Forbidden
      expression: >-
        variables.changedStatus.all(k,
          variables.isNodeStatus && k == 'conditions' || variables.isService && k in ['conditions', 'loadBalancer'])
        && dyn(object).status.?conditions.orValue([]).filter(c, c.type != variables.ownCondition)
          == dyn(oldObject).status.?conditions.orValue([]).filter(c, c.type != variables.ownCondition)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bootlace
  labels:
    {{- include "bootlace.labels" . | nindent 4 }}
spec:
  policyName: bootlace
  validationActions: [Deny]
{{- end }}
