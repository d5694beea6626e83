# One daemon on each node, for every pod there that mounts /run/pillion.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pillion
spec:
  selector:
    matchLabels: { app: pillion }
  template:
    metadata:
      labels: { app: pillion }
    spec:
      terminationGracePeriodSeconds: 45
      securityContext: { fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch }
      initContainers:
        # The kubelet makes the folder for root, and `fsGroup` does not apply to it.
        - name: own-socket-folder
          image: pillion
          command: [chown, "65532:65532", /run/pillion]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: socket, mountPath: /run/pillion }
      containers:
        - name: pillion
          image: pillion
          args: [serve, /models, --metrics=0.0.0.0:9464]
          ports:
            - { name: metrics, containerPort: 9464 }
          readinessProbe: { httpGet: { port: metrics, path: /ready }, periodSeconds: 2 }
          livenessProbe: { httpGet: { port: metrics, path: /live }, failureThreshold: 6 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: socket, mountPath: /run/pillion }
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /var/cache/pillion }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: socket, hostPath: { path: /run/pillion, type: DirectoryOrCreate } }
        - { name: models, persistentVolumeClaim: { claimName: pillion-models, readOnly: true } }
        - { name: cache, persistentVolumeClaim: { claimName: pillion-cache } }
        - { name: tmp, emptyDir: {} }
