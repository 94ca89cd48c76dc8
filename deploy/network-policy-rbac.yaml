# Gives kube-proxy's identities the further rights that --network-policy needs, for a kube-splice that signs in as
# kube-proxy did. The chart and kube-splice.yaml don't need this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-splice-network-policy
rules:
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-splice-network-policy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-splice-network-policy
subjects:
  # kubeadm's DaemonSet runs as this account.
  - kind: ServiceAccount
    name: kube-proxy
    namespace: kube-system
  # This is the usual name in the certificate of a kube-proxy that runs on the host.
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: system:kube-proxy
