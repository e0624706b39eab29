apiVersion: batch/v1
kind: CronJob
metadata:
  name: pvdask-retrain
spec:
  schedule: "17 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 21600
      backoffLimit: 2
      # The driver's Pod owns its cluster, so this also removes the cluster of a driver that was killed.
      ttlSecondsAfterFinished: 86400
      podFailurePolicy:
        rules:
          # A preempted driver is not a failed try.
          - action: Ignore
            onPodConditions:
              - type: DisruptionTarget
          # Status 2 is bad input, and 3 is data or a model that was rejected. A retry mends neither.
          - action: FailJob
            onExitCodes:
              containerName: driver
              operator: In
              values: [2, 3]
      template:
        metadata:
          labels:
            app.kubernetes.io/name: pvdask
        spec:
          serviceAccountName: pvdask
          restartPolicy: Never
          terminationGracePeriodSeconds: 60
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: driver
              image: pvdask
              command: [python, -m, pipelines.netflix]
              args:
                - --cluster=k8s
                - --source=$(SOURCE)
                - --registry=$(REGISTRY)
                - --target=all
                - --top=10
                - --publish=$(PUBLISH)
                - --strict
                - --keep=14
                - --log-format=json
                - --metrics-gateway=$(METRICS_GATEWAY)
                - --workers=$(WORKERS)
                - --memory-limit=$(WORKER_MEMORY)
                - --secret=pvdask-s3
                - --worker-service-account=pvdask-worker
              envFrom:
                - configMapRef:
                    name: pvdask-run
                - secretRef:
                    name: pvdask-s3
              env:
                - name: POD_NAME
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.name
                - name: OMP_NUM_THREADS
                  value: "1"
                - name: OPENBLAS_NUM_THREADS
                  value: "1"
                - name: MKL_NUM_THREADS
                  value: "1"
              resources:
                requests:
                  cpu: "1"
                  memory: 2Gi
                limits:
                  memory: 4Gi
              terminationMessagePolicy: FallbackToLogsOnError
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: scratch
                  mountPath: /tmp
          volumes:
            - name: scratch
              emptyDir: {}
