# The service on GPUs, for KubeRay 1.5.1 or newer. docs/deployment.md says how to make the image and the secrets.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: pissa
spec:
  # Only one cluster at a time can hold the database, so no second one may start beside it.
  upgradeStrategy:
    type: None
  serveConfigV2: |
    proxy_location: HeadOnly
    applications:
      - name: pissa
        route_prefix: /
        import_path: pissa_serve.service.cluster:application
        args:
          store: s3://pissa/store
          api_replicas: 2
          allow_hub: ["Qwen/*"]
          pools:
            - model: Qwen/Qwen3-30B-A3B
              tp: 4
              ep: 8
              etp: 1
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/name: pissa-head
        spec:
          enableServiceLinks: false
          containers:
            - name: ray-head
              image: registry.example.com/pissa-serve:gpu
              envFrom:
                - secretRef: { name: pissa-service }
                - secretRef: { name: pissa-storage }
              env:  # on a busy node, Serve would otherwise kill its proxy for being slow
                - { name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "60" }
                - { name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "60" }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { memory: 16Gi }
              # Not /readyz: KubeRay deploys the application only once this pod is ready, and the API should keep
              # taking requests while a pool recovers.
              readinessProbe:
                httpGet: { path: /api/gcs_healthz, port: 8265 }
                timeoutSeconds: 5
              livenessProbe: &alive
                httpGet: { path: /api/local_raylet_healthz, port: 52365 }
                initialDelaySeconds: 60
                timeoutSeconds: 5
                failureThreshold: 12
    workerGroupSpecs:
      # One node for the pool, and one for init jobs.
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: registry.example.com/pissa-serve:gpu
                envFrom:
                  - secretRef: { name: pissa-service }
                  - secretRef: { name: pissa-storage }
                resources:
                  limits: { cpu: "32", memory: 256Gi, nvidia.com/gpu: "8" }
                readinessProbe:
                  httpGet: { path: /api/local_raylet_healthz, port: 52365 }
                  timeoutSeconds: 5
                livenessProbe: *alive
---
# Use this one. KubeRay's own service also selects the workers, where nothing listens.
apiVersion: v1
kind: Service
metadata:
  name: pissa-api
spec:
  selector:
    app.kubernetes.io/name: pissa-head
  ports:
    - { name: http, port: 8000, targetPort: serve }
