# Actors, each pod with its own collector. It needs Kubernetes 1.29 or newer, for native sidecars.
# Replace the two images, the bucket and the NATS address, or remove the sink that you do not need.
# A StatefulSet gives each pod its spool back after a restart or a move, so that what was
# acknowledged is still delivered.
apiVersion: v1
kind: Service
metadata:
  name: actors
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: actors}
  ports:
    - {name: metrics, port: 9464}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: actors
spec:
  serviceName: actors
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: actors}
  template:
    metadata:
      labels: {app.kubernetes.io/name: actors}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # One period covers both: up to 30 s for the actor to flush, and then the collector's drain.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: collector
          image: rl-collector:0.2.0  # built with EXTRAS=s3
          # This makes it a sidecar: it starts before the actor, and is stopped after it.
          restartPolicy: Always
          args:
            - serve
            - --listen=tcp://127.0.0.1:7776
            - --http=0.0.0.0:9464
            - --spool=/data/spool
            - --spool-limit=8GiB
            - --sink=arrow:s3://my-bucket/runs/a
            - --sink=nats://nats:4222?format=2&replicas=3
            - --drain-timeout=30
          # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION; off AWS, also AWS_ENDPOINT_URL.
          envFrom:
            - secretRef: {name: bucket-keys}
          ports:
            - {name: metrics, containerPort: 9464}
          # Five minutes to recover a full spool.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            # Not for the whole pod: most actors' images run as root.
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /data}
      containers:
        - name: actor
          image: your-actor:latest
          env:
            - {name: COLLECTOR_URL, value: "tcp://127.0.0.1:7776"}
  volumeClaimTemplates:
    - metadata:
        name: spool
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 13Gi}
