# A patch for kubeadm's kube-proxy DaemonSet, once it has kube-splice's image: it enforces NetworkPolicy. Apply
# deploy/network-policy-rbac.yaml first. kube-proxy does not know the flag, so roll-back.yaml takes it away again.
spec:
  template:
    spec:
      containers:
        - name: kube-proxy
          # kubeadm puts its own flags in `command`, and these are added to them.
          args: [--network-policy=enforce]
