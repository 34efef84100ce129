apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitwire-proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app: splitwire-proxy}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: splitwire-proxy}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8404"
    spec:
      # The image stops softly, and ends when its streams have reopened elsewhere. Above PROXY_STOP_AFTER.
      terminationGracePeriodSeconds: 390
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: splitwire-proxy}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: splitwire-proxy}
      containers:
        - name: haproxy
          image: haproxy:2.6
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            # In full, since HAProxy's resolver uses no search domains.
            - name: REPLICA_NAME
              value: splitwire-server.$(NAMESPACE).svc.cluster.local
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 8404}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # It goes on accepting until the Service has stopped sending connections.
            preStop:
              sleep: {seconds: 15}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: splitwire-proxy}
---
# What the edges connect to.
apiVersion: v1
kind: Service
metadata:
  name: splitwire
spec:
  type: LoadBalancer
  selector: {app: splitwire-proxy}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: splitwire-proxy
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: splitwire-proxy}
