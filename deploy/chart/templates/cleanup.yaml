# Has no pods until a node is labelled `kube-splice/node=cleanup`. Then the proxy leaves that node, and this removes its
# rules. A stopping proxy can't do that itself: it doesn't know whether it will be back.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ printf "%s-cleanup" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kube-splice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kube-splice.labels" . | nindent 6 }}
      app.kubernetes.io/component: cleanup
  template:
    metadata:
      labels:
        {{- include "kube-splice.labels" . | nindent 8 }}
        app.kubernetes.io/component: cleanup
    spec:
      {{- include "kube-splice.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      # As process 1, `sleep` ignores SIGTERM.
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kubernetes.io/os: linux
        kube-splice/node: cleanup
      # Wait until the proxy has drained and gone, as --cleanup fails until then.
      affinity:
        {{- include "kube-splice.apartFrom" "proxy" | nindent 8 }}
      initContainers:
        - name: cleanup
          {{- include "kube-splice.image" . | nindent 10 }}
          args: [--cleanup]
          {{- include "kube-splice.securityContext" . | nindent 10 }}
          volumeMounts:
            {{- include "kube-splice.hostMounts" . | nindent 12 }}
      containers:
        # A Ready pod says that its node is clean.
        - name: done
          {{- include "kube-splice.image" . | nindent 10 }}
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        {{- include "kube-splice.hostVolumes" . | nindent 8 }}
