apiVersion: v1
kind: ServiceAccount
metadata:
  name: perkey-lb
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: perkey-lb
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # Its UID is the default cluster id.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: perkey-lb
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: perkey-lb
subjects:
  - kind: ServiceAccount
    name: perkey-lb
    namespace: kube-system
---
# The leader's claim. perkey derives the Lease's name from the key, perkey-lb.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: perkey-lb
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [perkey-perkey-lb-14ddc89ecaffa28dcb1d]
    verbs: [get, list, watch, update, delete]
  # A create cannot be limited by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: perkey-lb
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: perkey-lb
subjects:
  - kind: ServiceAccount
    name: perkey-lb
    namespace: kube-system
