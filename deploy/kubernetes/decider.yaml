apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-decider
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: perdure, role: decider }
  template:
    metadata:
      labels: { app: perdure, role: decider }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: decider
          image: perdure
          args: [decider, "$(APP)"]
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
          livenessProbe:
            httpGet: { path: /healthz, port: telemetry }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 512Mi }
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
  name: perdure-decider
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: perdure, role: decider }
