# The daemon beside one application. It starts first, and stops last.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pillion-sidecar
spec:
  selector:
    matchLabels: { app: pillion-sidecar }
  template:
    metadata:
      labels: { app: pillion-sidecar }
    spec:
      terminationGracePeriodSeconds: 45
      securityContext: { fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch }
      initContainers:
        - name: pillion
          image: pillion
          args: [serve, /models, --metrics=0.0.0.0:9464]
          ports:
            - { name: metrics, containerPort: 9464 }
          restartPolicy: Always
          # The application starts once the models are ready, which may take an hour of compiling.
          startupProbe: { httpGet: { port: metrics, path: /ready }, periodSeconds: 1, failureThreshold: 3600 }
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
            - { name: shm, mountPath: /dev/shm }
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /var/cache/pillion }
            - { name: tmp, mountPath: /tmp }
      containers:
        - name: app
          image: my-app
          env:
            - { name: PILLION_SOCKET, value: /run/pillion/pillion.sock }
          securityContext:
            runAsUser: 1000
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: socket, mountPath: /run/pillion, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: socket, emptyDir: {} }
        # For named regions only.
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
        - { name: models, persistentVolumeClaim: { claimName: pillion-models, readOnly: true } }
        - { name: cache, persistentVolumeClaim: { claimName: pillion-cache } }
        - { name: tmp, emptyDir: {} }
