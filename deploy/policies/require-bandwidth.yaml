# An example: in namespaces labelled nodealloc.dev/bandwidth=required, every pod must carry an egress cap.
#
# A policy on pods cannot read the claims that they name. So each such namespace has one ResourceClaimTemplate called
# "bandwidth" (see ../examples/bandwidth.yaml), which the policy takes as its parameter, and every pod must use it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-require-bandwidth
spec:
  failurePolicy: Fail
  paramKind:
    apiVersion: resource.k8s.io/v1
    kind: ResourceClaimTemplate
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  variables:
    - name: claims
      expression: >-
        object.spec.?resourceClaims.orValue([])
          .filter(claim, claim.?resourceClaimTemplateName.orValue('') == params.metadata.name)
          .map(claim, claim.name)
  validations:
    - expression: >-
        params.spec.spec.?devices.?requests.orValue([]).exists(request,
          request.?exactly.deviceClassName.orValue('') == 'bandwidth.nodealloc.dev'
          && !request.exactly.?adminAccess.orValue(false)
          && quantity(string(dyn(request.exactly).?capacity.?requests.?egress.orValue('0'))).isGreaterThan(quantity('0')))
      message: the ResourceClaimTemplate "bandwidth" must request egress from bandwidth.nodealloc.dev
    - expression: size(variables.claims) > 0
      message: pods in this namespace need a claim from the ResourceClaimTemplate "bandwidth"
    # Only a container that references the claim is held back while the agent is away.
    - expression: >-
        size(variables.claims) == 0
        || (object.spec.containers + object.spec.?initContainers.orValue([])).all(container,
          container.?resources.?claims.orValue([]).exists(claim, claim.name in variables.claims && !has(claim.request)))
      message: every container and init container must list the whole bandwidth claim in resources.claims
    - expression: "!object.spec.?hostNetwork.orValue(false)"
      message: a pod on the host's network cannot be capped
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-require-bandwidth
spec:
  policyName: nodealloc-require-bandwidth
  validationActions: [Deny]
  # With no namespace here, the template is looked up in the pod's.
  paramRef:
    name: bandwidth
    parameterNotFoundAction: Deny
  matchResources:
    namespaceSelector:
      matchLabels:
        nodealloc.dev/bandwidth: required
