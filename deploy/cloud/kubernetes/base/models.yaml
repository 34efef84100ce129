# The folder of bundles. Every replica reads it, so its storage class must be one that nodes can share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: splitwire-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
