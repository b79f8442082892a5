apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-node
spec:
  replicas: 0 # kustomization.yaml shows how to run nodes.
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: perdure, role: node }
  template:
    metadata:
      labels: { app: perdure, role: node }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      terminationGracePeriodSeconds: 35 # A node drains for up to 25 s.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: perdure, role: node }
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: node
          image: perdure
          args: [node, "$(APP)"]
          envFrom:
            - configMapRef: { name: perdure }
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: perdure, key: REDIS_PASSWORD }
            - name: RABBITMQ_PASSWORD
              valueFrom:
                secretKeyRef: { name: perdure, key: RABBITMQ_PASSWORD }
            - name: PERDURE_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@$(REDIS_ADDRESS)/0
            - name: PERDURE_AMQP_URL
              value: amqp://perdure:$(RABBITMQ_PASSWORD)@$(RABBITMQ_ADDRESS)/
          ports:
            - { name: telemetry, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: telemetry }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: telemetry }
            timeoutSeconds: 5
          # No liveness probe: an activity may hold the GIL for any length of time.
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: archive, mountPath: /archive }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: archive, persistentVolumeClaim: { claimName: perdure-archive } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-node
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: perdure, role: node }
