# Mounts both volumes while their pods are stopped. docs/operations.md has the restore commands.
apiVersion: v1
kind: Pod
metadata:
  name: perdure-restore
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    fsGroup: 10001
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: redis
      image: redis:8
      command: [sleep, infinity]
      securityContext:
        runAsUser: 999
        runAsGroup: 999
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: data, mountPath: /data }
    - name: archive
      image: redis:8 # Any image that has tar.
      command: [sleep, infinity]
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: archive, mountPath: /archive }
  volumes:
    - { name: data, persistentVolumeClaim: { claimName: data-perdure-redis-0 } }
    - { name: archive, persistentVolumeClaim: { claimName: perdure-archive } }
