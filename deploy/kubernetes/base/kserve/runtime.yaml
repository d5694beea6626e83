# KServe puts what `storageUri` names in /mnt/models.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: pillion
spec:
  protocolVersions: [v2, grpc-v2]
  supportedModelFormats:
    - { name: onnx, version: "1" }
    - { name: triton, version: "2" }
  annotations:
    prometheus.kserve.io/port: "9464"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: pillion
      args:
        - serve
        - /mnt/models
        - --http=0.0.0.0:8080
        - --grpc=0.0.0.0:9000
        - --metrics=0.0.0.0:9464
        - --token-file=/etc/pillion-token/token
      readinessProbe: { httpGet: { port: 8080, path: /v2/health/ready }, periodSeconds: 2 }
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
        - { name: cache, mountPath: /var/cache/pillion }
        - { name: tmp, mountPath: /tmp }
        - { name: token, mountPath: /etc/pillion-token, readOnly: true }
  volumes:
    - { name: socket, emptyDir: {} }
    - { name: cache, emptyDir: {} }
    - { name: tmp, emptyDir: {} }
    - { name: token, secret: { secretName: pillion-token } }
