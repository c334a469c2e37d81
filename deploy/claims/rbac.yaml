# What a pod needs to take claims with the store k8s://. Apply it in the pod's namespace, and set
# `serviceAccountName: perkey` on the pod, or bind the role to the account that the pod already has:
#
#   kubectl apply -n NAMESPACE -f deploy/claims/rbac.yaml
#
# The role covers every Lease in the namespace, because a Lease's name is not known before its key is.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: perkey
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: perkey
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: perkey
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: perkey
subjects:
  - kind: ServiceAccount
    name: perkey
