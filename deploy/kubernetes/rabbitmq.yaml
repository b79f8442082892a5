# One broker. It needs no volume, because all state is in Redis.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-rabbitmq
spec:
  replicas: 1
  strategy:
    type: Recreate # Two unclustered brokers would partition the roles.
  selector:
    matchLabels: { app: perdure, role: rabbitmq }
  template:
    metadata:
      labels: { app: perdure, role: rabbitmq }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: rabbitmq
          image: rabbitmq:4
          env:
            - name: RABBITMQ_DEFAULT_USER
              value: perdure
            - name: RABBITMQ_DEFAULT_PASS
              valueFrom:
                secretKeyRef: { name: perdure, key: RABBITMQ_PASSWORD }
          ports:
            - { name: amqp, containerPort: 5672 }
          readinessProbe:
            tcpSocket: { port: amqp }
            periodSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-rabbitmq
spec:
  selector: { app: perdure, role: rabbitmq }
  ports:
    - { name: amqp, port: 5672 }
