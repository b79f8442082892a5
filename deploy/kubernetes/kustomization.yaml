# Requires a Secret named perdure; docs/operations.md has the command that creates it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - archive.yaml
  - redis.yaml
  - rabbitmq.yaml
  - coordinator.yaml
  - decider.yaml
  - worker.yaml
  - node.yaml
  - console.yaml

# To run nodes, each of which is all three roles in one process, uncomment this.
# replicas:
#   - { name: perdure-node, count: 3 }
#   - { name: perdure-coordinator, count: 0 }
#   - { name: perdure-decider, count: 0 }
#   - { name: perdure-worker, count: 0 }

# Your image: Perdure's, or one built on it with your app.
images:
  - name: perdure
    newName: registry.example.com/perdure
    newTag: 0.1.0

# A generated ConfigMap's name includes a hash of its values, so a change restarts the pods.
configMapGenerator:
  - name: perdure
    literals:
      - APP=example/app.py
      - REDIS_ADDRESS=perdure-redis:6379
      - RABBITMQ_ADDRESS=perdure-rabbitmq:5672
      - PERDURE_ARCHIVE_URL=/archive
      - PERDURE_ARCHIVE_AFTER=1d
      - PERDURE_LOG_FORMAT=json
      - PERDURE_TELEMETRY_HOST=0.0.0.0
      - PERDURE_TELEMETRY_PORT=9464
