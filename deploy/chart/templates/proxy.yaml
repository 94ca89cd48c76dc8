{{- range .Values.extraArgs }}
{{- if regexMatch "^--beside[-_]kube[-_]proxy(=|$)" . }}
{{- fail "`extraArgs` has --beside-kube-proxy; set `besideKubeProxy` instead, as the rights and the ports follow that" }}
{{- end }}
{{- end }}
{{- $connectionLog := .Values.connectionLog | default "" }}
{{- $logsToFile := hasPrefix "/" $connectionLog -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kube-splice.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kube-splice.labels" . | nindent 6 }}
      app.kubernetes.io/component: proxy
  # The new pod starts beside the old one and takes over its connections.
  {{- include "kube-splice.surge" . | nindent 2 }}
  # For this long the old pod stays, and serves again if the new one dies.
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- include "kube-splice.labels" . | nindent 8 }}
        app.kubernetes.io/component: proxy
    spec:
      {{- include "kube-splice.pod" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name | quote }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 10 }}
      {{- include "kube-splice.placement" . | nindent 6 }}
        # The cleanup pod's own rule has the same effect, but then the scheduler takes minutes to notice that it has gone.
        {{- include "kube-splice.apartFrom" "cleanup" | nindent 8 }}
      {{- if and .Values.setSysctls (not .Values.besideKubeProxy) }}
      initContainers:
        - name: sysctls
          {{- include "kube-splice.image" . | nindent 10 }}
          args:
            - --init-only
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          securityContext:
            privileged: true
      {{- end }}
      containers:
        # No ports: they would keep the new pod off the node while the old one is there.
        - name: kube-splice
          {{- include "kube-splice.image" . | nindent 10 }}
          args:
            - --hostname-override=$(NODE_NAME)
            - --ready-file=/run/pod/ready
            - --shutdown-timeout={{ .Values.shutdownTimeoutSeconds }}s
            # The score that the kubelet gives a node-critical pod; a lower one takes CAP_SYS_RESOURCE.
            - --oom-score-adj=-997
            {{- if .Values.besideKubeProxy }}
            - --beside-kube-proxy
            {{- else }}
            # /proc/sys is read-only in a pod that is not privileged.
            - --conntrack-max-per-core=0
            - --conntrack-tcp-timeout-established=0
            - --conntrack-tcp-timeout-close-wait=0
            {{- end }}
            {{- /* In kube-proxy's place off is the default, and the image of release 0.1.0 does not know the flag. */}}
            {{- $networkPolicy := include "kube-splice.networkPolicy" . }}
            {{- if or .Values.besideKubeProxy (ne $networkPolicy "off") }}
            - --network-policy={{ $networkPolicy }}
            {{- end }}
            {{- with .Values.clusterCIDR }}
            - {{ printf "--cluster-cidr=%s" . | quote }}
            {{- end }}
            {{- if or .Values.monitoring.expose .Values.monitoring.podMonitor }}
            - --metrics-bind-address=$(NODE_IP)
            {{- end }}
            {{- if $logsToFile }}
            - {{ printf "--connection-log=/var/log/kube-splice/%s" (base $connectionLog) | quote }}
            {{- else if $connectionLog }}
            - --connection-log=-
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            {{- /* Without these, the kubelet gives the address of the `kubernetes` Service. */}}
            {{- if or .Values.apiServer.host (not .Values.besideKubeProxy) }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ include "kube-splice.apiServerHost" . }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ quote .Values.apiServer.port }}
            {{- end }}
          # During an upgrade the old pod would answer an HTTP probe that is meant for the new one.
          {{- include "kube-splice.readinessProbe" . | nindent 10 }}
          {{- with include "kube-splice.livenessRequest" . }}
          # Nothing is restarted until the port has answered once. A new pod may wait long for the API server, beside
          # an old one that has another port.
          startupProbe:
            httpGet:
              {{- . | nindent 14 }}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1000000
          # This fails for a hang, and not for rules that keep failing, which a restart would not cure. During an
          # upgrade, the pod that serves answers for both.
          livenessProbe:
            httpGet:
              {{- . | nindent 14 }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A process that hangs may never finish its drain.
            terminationGracePeriodSeconds: 5
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "kube-splice.securityContext" . | nindent 10 }}
          volumeMounts:
            {{- include "kube-splice.hostMounts" . | nindent 12 }}
            - name: pod
              mountPath: /run/pod
            {{- if $logsToFile }}
            - name: connection-log
              mountPath: /var/log/kube-splice
            {{- end }}
      volumes:
        {{- include "kube-splice.hostVolumes" . | nindent 8 }}
        - name: pod
          emptyDir: {}
        {{- if $logsToFile }}
        # A mount of the file itself would not follow its rotation.
        - name: connection-log
          hostPath:
            path: {{ dir $connectionLog | quote }}
            type: DirectoryOrCreate
        {{- end }}
