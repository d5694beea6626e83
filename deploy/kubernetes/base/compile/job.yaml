# Fills the cache, so that daemons start with their programs. It needs a GPU of their kind.
apiVersion: batch/v1
kind: Job
metadata:
  name: pillion-compile
spec:
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      securityContext: { fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: pillion
          image: pillion
          args: [compile, /models]
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /var/cache/pillion }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, persistentVolumeClaim: { claimName: pillion-models, readOnly: true } }
        - { name: cache, persistentVolumeClaim: { claimName: pillion-cache } }
        - { name: tmp, emptyDir: {} }
