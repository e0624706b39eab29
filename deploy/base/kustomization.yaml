# What any run needs. ../scheduled and ../once each add a workload.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - network-policy.yaml
configMapGenerator:
  - name: pvdask-run
    options:
      disableNameSuffixHash: true
    literals:
      - SOURCE=s3://pvdask/ratings
      - REGISTRY=s3://pvdask/registry
      - PUBLISH=s3://pvdask/latest
      # With a push gateway's address, such as http://pushgateway.monitoring:9091, runs send it their metrics.
      - METRICS_GATEWAY=
      - WORKERS=2
      - WORKER_MEMORY=4GiB
namespace: pvdask
