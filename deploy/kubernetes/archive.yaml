# Closed runs, which several pods read and write. It needs a storage class with ReadWriteMany, such as
# NFS, EFS, Filestore or Azure Files. docs/operations.md shows how to use a bucket instead.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: perdure-archive
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 100Gi }
