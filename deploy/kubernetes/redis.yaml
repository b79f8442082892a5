# One Redis, which holds all state. While it is down, workflows wait.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: perdure-redis
spec:
  replicas: 1
  serviceName: perdure-redis
  selector:
    matchLabels: { app: perdure, role: redis }
  template:
    metadata:
      labels: { app: perdure, role: redis }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:8
          args:
            - redis-server
            - --requirepass
            - $(REDISCLI_AUTH)
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --maxmemory
            - 2gb
            - --maxmemory-policy
            - noeviction
            - --save
            - ""
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: perdure, key: REDIS_PASSWORD }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            exec: { command: [redis-cli, -e, ping] }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: { port: redis } # Unlike PING, this succeeds while Redis loads its data.
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 3Gi } # Above maxmemory, for AOF rewrites and snapshots.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-redis
spec:
  selector: { app: perdure, role: redis }
  ports:
    - { name: redis, port: 6379 }
