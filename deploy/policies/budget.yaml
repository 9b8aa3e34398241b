# Holds a team to 4Gi, 4 CPUs, 1G in each direction and 4000 iops; see docs/claiming.md#budgets.
# It relies on requireRequests, which is on by default. To apply it:
#   kubectl label namespace TEAM nodealloc.dev/budget=true
#   kubectl apply --namespace TEAM --filename budget.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: nodealloc-budget
spec:
  hard:
    requests.memory: 4Gi
    requests.cpu: "4"
    requests.hugepages-2Mi: "0"
    requests.hugepages-1Gi: "0"
    # A quota counts requests, not their rates. The policy bounds each to 250M.
    bandwidth.nodealloc.dev.deviceclass.resource.k8s.io/devices: "4"
    # And each of these to 1000.
    disk.nodealloc.dev.deviceclass.resource.k8s.io/devices: "4"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-budget
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
  variables:
    - name: spec
      expression: "object.kind == 'ResourceClaimTemplate' ? dyn(object.spec).spec : dyn(object.spec)"
  validations:
    # By the capacity's name, since the quota would not count another class that selects the same NICs.
    - expression: >-
        variables.spec.?devices.?requests.orValue([]).all(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).all(choice,
            choice.?capacity.?requests.orValue({}).all(name,
              !name.matches('^(nodealloc[.]dev/)?(egress|ingress)$')
              || (choice.deviceClassName == 'bandwidth.nodealloc.dev'
                && !quantity(string(choice.capacity.requests[name])).isGreaterThan(quantity('250M'))))))
      reason: Forbidden
      message: >-
        in this namespace a request for bandwidth must use the class bandwidth.nodealloc.dev and ask for at most 250M.
        The requests of one claim add up.
    - expression: >-
        variables.spec.?devices.?requests.orValue([]).all(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).all(choice,
            choice.?capacity.?requests.orValue({}).all(name,
              !name.matches('^(nodealloc[.]dev/)?iops$')
              || (choice.deviceClassName == 'disk.nodealloc.dev'
                && !quantity(string(choice.capacity.requests[name])).isGreaterThan(quantity('1000'))))))
      reason: Forbidden
      message: in this namespace a request for iops must use the class disk.nodealloc.dev and ask for at most 1000.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-budget
spec:
  policyName: nodealloc-budget
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        nodealloc.dev/budget: "true"
