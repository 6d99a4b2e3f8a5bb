# For an existing Ray cluster: serve deploy deploy/serve.yaml
# Ray must have been started with PISSA_API_KEY, PISSA_DATABASE_URL and the AWS_* variables in its environment.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: pissa
    route_prefix: /
    import_path: pissa_serve.service.cluster:application
    args:
      store: s3://pissa/store
      api_replicas: 2
      allow_hub: ["Qwen/*"]
      pools:
        - model: Qwen/Qwen3-0.6B
