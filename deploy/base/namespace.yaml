apiVersion: v1
kind: Namespace
metadata:
  name: pvdask
  labels:
    pod-security.kubernetes.io/enforce: restricted
