# One run and no schedule: a Job that takes its whole spec, the image included, from the CronJob.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: pvdask
resources:
  - ../scheduled
  - job.yaml
replacements:
  - source:
      kind: CronJob
      fieldPath: spec.jobTemplate.spec
    targets:
      - select:
          kind: Job
        fieldPaths: [spec]
# Read above, but not applied.
patches:
  - target:
      kind: CronJob
    patch: |-
      - op: add
        path: /metadata/annotations/config.kubernetes.io~1local-config
        value: "true"
