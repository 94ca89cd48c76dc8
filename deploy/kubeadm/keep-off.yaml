# A patch for kubeadm's kube-proxy DaemonSet: it leaves each node that has a `kube-splice/node` label.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: kube-splice/node, operator: DoesNotExist }
