# Example manifests for --manifests, and the ones that `kube-splice demo` serves.
#
# Without a cluster nobody hands out addresses or watches pods, so each Service names its own
# clusterIP, and an EndpointSlice lists its backends. These addresses are all on loopback.

# Each new connection goes to the next backend.
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: demo
spec:
  clusterIP: 127.96.0.10
  ports:
    - name: http
      port: 8080
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  namespace: demo
  labels:
    kubernetes.io/service-name: web  # ties the slice to its Service
addressType: IPv4
ports:
  - name: http  # the name of the Service's port, and the number that the backends listen on
    port: 9080
endpoints:
  - addresses: [127.244.0.1]
  - addresses: [127.244.0.2]
  - addresses: [127.244.0.3]
---
# Each client address stays with one backend.
apiVersion: v1
kind: Service
metadata:
  name: sticky
  namespace: demo
spec:
  clusterIP: 127.96.0.11
  sessionAffinity: ClientIP
  ports:
    - name: http
      port: 8080
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: sticky-1
  namespace: demo
  labels:
    kubernetes.io/service-name: sticky
addressType: IPv4
ports:
  - name: http
    port: 9080
endpoints:
  - addresses: [127.244.0.1]
  - addresses: [127.244.0.2]
  - addresses: [127.244.0.3]
---
# UDP. The protocol must be given in both objects.
apiVersion: v1
kind: Service
metadata:
  name: echo
  namespace: demo
spec:
  clusterIP: 127.96.0.12
  ports:
    - name: echo
      protocol: UDP
      port: 8007
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: echo-1
  namespace: demo
  labels:
    kubernetes.io/service-name: echo
addressType: IPv4
ports:
  - name: echo
    protocol: UDP
    port: 9007
endpoints:
  - addresses: [127.244.0.1]
