# One init job on a cluster of its own, with no service and no database. A second attempt reuses finished files.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: pissa-init
spec:
  entrypoint: pissa init Qwen/Qwen3-30B-A3B --rank 64 --tp 4 --ep 8 --etp 1 --output s3://pissa/qwen3-30b-a3b-r64
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: ray-head
              image: registry.example.com/pissa-serve:gpu
              envFrom:
                - secretRef: { name: pissa-storage }
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { memory: 8Gi }
              readinessProbe:
                httpGet: { path: /api/gcs_healthz, port: 8265 }
                timeoutSeconds: 5
              livenessProbe: &alive
                httpGet: { path: /api/local_raylet_healthz, port: 52365 }
                initialDelaySeconds: 60
                timeoutSeconds: 5
                failureThreshold: 12
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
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
                  - secretRef: { name: pissa-storage }
                resources:
                  limits: { cpu: "32", memory: 256Gi, nvidia.com/gpu: "8" }
                readinessProbe:
                  httpGet: { path: /api/local_raylet_healthz, port: 52365 }
                  timeoutSeconds: 5
                livenessProbe: *alive
