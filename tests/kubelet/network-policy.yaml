apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nothing-reaches-echo
spec:
  podSelector:
    matchLabels: { app: echo }
  policyTypes: [Ingress]
