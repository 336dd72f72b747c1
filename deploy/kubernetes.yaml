# NOT APPLIED IN CI, and its image is not built there. A test starts a server with these arguments and variables,
# outside a cluster, and calls the probes. See docs/operations.md. For Kubernetes 1.30 or newer.
#
#   kubectl create secret generic lora-cache \
#       --from-literal api-key=$(openssl rand -hex 32) --from-literal admin-key=$(openssl rand -hex 32)
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lora-cache-adapters
spec:
  # Name a storageClassName that gives what docs/store.md asks of a shared file system, such as NFS 4.
  # User 10001 must be able to write to it: many NFS volumes ignore fsGroup.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lora-cache
spec:
  replicas: 2
  selector:
    matchLabels: {app: lora-cache}
  template:
    metadata:
      labels: {app: lora-cache}
      annotations:
        # /metrics needs the API key, which an annotation cannot carry: give it to the scrape job, or see below.
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # Or a Service named lora-cache, lora-cache-http or the like would set variables that are the server's flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # more than preStop and --grace-seconds together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would visit every stored file
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: lora-cache # built from the Dockerfile: put your registry's name for it here
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --adapter-store=/var/lib/lora-cache
            - --shared-store
            - --grace-seconds=25
            - --log-format=json
          env:
            - name: LORA_CACHE_API_KEY
              valueFrom:
                secretKeyRef: {name: lora-cache, key: api-key}
            - name: LORA_CACHE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: lora-cache, key: admin-key}
            # Make this true for a scraper that can send no key, such as llm-d's. /metrics names the adapters.
            - {name: LORA_CACHE_PUBLIC_METRICS, value: "false"}
            # For a GPU: make the device cuda, take out the device cache (it then has 90% of the GPU), and add
            # `nvidia.com/gpu: 1` to the limits.
            - {name: LORA_CACHE_DEVICE, value: cpu}
            - {name: LORA_CACHE_DEVICE_CACHE, value: 1GiB}
            - {name: LORA_CACHE_HOST_CACHE, value: 2GiB}
          resources:
            # `lora-cache plan` with the sizes above gives 1.4 GiB for the device and 2 GiB for the host tier. Python
            # and torch take up to 1 GiB more, and the rest is for uploads. The kernels start a thread for each CPU.
            requests: {cpu: "4", memory: 5Gi}
            limits: {cpu: "4", memory: 5Gi}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          # /health needs no key, and answers 503 while the server loads and while it drains.
          startupProbe: # the other two wait for it: 30 minutes to download, load and compile
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe: # slower than a drain, so that it never cuts one short
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # a draining server refuses new calls, so let the Service stop sending them first
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: adapters, mountPath: /var/lib/lora-cache}
            - {name: cache, mountPath: /cache}
            - {name: uploads, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm} # for --tensor-parallel; the default is 64 MiB
      volumes:
        - name: adapters
          persistentVolumeClaim: {claimName: lora-cache-adapters}
        - {name: cache, emptyDir: {}}
        - {name: uploads, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: lora-cache
spec:
  selector: {app: lora-cache}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
