# Replicas behind one address, for callers on other machines.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pillion-service
spec:
  replicas: 2
  selector:
    matchLabels: { app: pillion-service }
  template:
    metadata:
      labels: { app: pillion-service }
    spec:
      terminationGracePeriodSeconds: 45
      securityContext: { fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: pillion
          image: pillion
          args:
            - serve
            - /models
            - --http=0.0.0.0:8000
            - --grpc=0.0.0.0:8001
            - --metrics=0.0.0.0:9464
            - --token-file=/etc/pillion-token/token
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 9464 }
          readinessProbe: { httpGet: { port: metrics, path: /ready }, periodSeconds: 2 }
          livenessProbe: { httpGet: { port: metrics, path: /live }, failureThreshold: 6 }
          # The Service takes a moment to stop sending callers.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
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
            - { name: token, mountPath: /etc/pillion-token, readOnly: true }
      volumes:
        - { name: socket, emptyDir: {} }
        - { name: models, persistentVolumeClaim: { claimName: pillion-models, readOnly: true } }
        - { name: cache, persistentVolumeClaim: { claimName: pillion-cache } }
        - { name: tmp, emptyDir: {} }
        - { name: token, secret: { secretName: pillion-token } }
