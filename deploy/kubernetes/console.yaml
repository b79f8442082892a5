apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-console
spec:
  replicas: 1
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: perdure, role: console }
  template:
    metadata:
      labels: { app: perdure, role: console }
    spec:
      terminationGracePeriodSeconds: 35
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
        - name: console
          image: perdure
          args: [serve, --host, 0.0.0.0, --port, "8080"]
          envFrom:
            - configMapRef: { name: perdure }
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: perdure, key: REDIS_PASSWORD }
            - name: RABBITMQ_PASSWORD
              valueFrom:
                secretKeyRef: { name: perdure, key: RABBITMQ_PASSWORD }
            - name: PERDURE_TOKEN
              valueFrom:
                secretKeyRef: { name: perdure, key: PERDURE_TOKEN }
            - name: PERDURE_TOKENS # NAME:ROLE:SECRET,... where ROLE is viewer or operator
              valueFrom:
                secretKeyRef: { name: perdure, key: PERDURE_TOKENS, optional: true }
            - name: PERDURE_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@$(REDIS_ADDRESS)/0
            - name: PERDURE_AMQP_URL
              value: amqp://perdure:$(RABBITMQ_PASSWORD)@$(RABBITMQ_ADDRESS)/
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # Lets the Service stop routing requests to this pod.
          resources:
            requests: { cpu: 100m, memory: 256Mi }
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
apiVersion: v1
kind: Service
metadata:
  name: perdure-console
spec:
  selector: { app: perdure, role: console }
  ports:
    - { name: http, port: 8080 }
