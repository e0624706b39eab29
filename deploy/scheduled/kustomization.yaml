apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: pvdask
resources:
  - ../base
  - cronjob.yaml
images:
  - name: pvdask
    newName: registry.example.com/pvdask
    newTag: 0.2.0
