apiVersion: batch/v1
kind: Job
metadata:
  name: pvdask-train
spec: {}
