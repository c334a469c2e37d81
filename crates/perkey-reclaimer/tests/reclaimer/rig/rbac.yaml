# What the stock Weave Net DaemonSet may do, and no more.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: weave-net}
rules:
  - {apiGroups: [""], resources: [nodes, pods, namespaces], verbs: [get, list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: weave-net}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weave-net}
subjects: [{kind: ServiceAccount, name: weave-net, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: weave-net, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [weave-net], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: weave-net, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weave-net}
subjects: [{kind: ServiceAccount, name: weave-net, namespace: kube-system}]
