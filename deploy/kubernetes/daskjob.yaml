# One gpuflow command on GPU workers, through the Dask operator. docs/deployment.md has the steps.
# Edit the lines marked EDIT.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuflow-dask
data:
  dask.yaml: |
    distributed:
      comm:
        default-scheme: tls
        require-encryption: true
        timeouts:
          connect: 600s  # Pods start in any order, and the image may have to be pulled first.
        tls:
          ca-file: /etc/gpuflow/cert.pem
          scheduler: &pair {cert: /etc/gpuflow/cert.pem, key: /etc/gpuflow/key.pem}
          worker: *pair
          client: *pair
      diagnostics:
        nvml: false  # It would stop the pods under MIG. GpuWorker watches its GPU where it can.
      nanny:
        pre-spawn-environ:  # Otherwise every decoded chunk is paged in afresh.
          MALLOC_MMAP_THRESHOLD_: 33554432
          MALLOC_TRIM_THRESHOLD_: 134217728
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: gpuflow  # The scheduler's address and the service's selector repeat this name.
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: job
          image: &image gpuflow:latest  # EDIT: built from deploy/containers/Dockerfile
          command: [gpuflow]
          args:  # EDIT: the command, up to --scheduler
            - histogram
            - /data/frames.zarr
            - /data/histogram.zarr
            - --bins
            - "1000"
            - --range
            - "-0.5"
            - "999.5"
            - --scheduler
            - $(DASK_SCHEDULER_ADDRESS)
            - --device
            - gpu
          env: &environment
            - &config-folder {name: DASK_CONFIG, value: /etc/gpuflow}
            # The operator would set a tcp:// address.
            - &address {name: DASK_SCHEDULER_ADDRESS, value: "tls://gpuflow-scheduler:8786"}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - &config-mount {name: config, mountPath: /etc/gpuflow, readOnly: true}
            - &data-mount {name: data, mountPath: /data}
      volumes:
        - &config
          name: config
          projected:
            defaultMode: 288  # 0440
            sources:
              - configMap: {name: gpuflow-dask}
              - secret: {name: gpuflow-tls}
        - &data
          name: data
          persistentVolumeClaim: {claimName: gpuflow-data}  # EDIT: must allow ReadWriteMany
  cluster:
    spec:
      worker:
        replicas: 4  # EDIT: the number of GPUs
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          terminationGracePeriodSeconds: 60
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              command: [dask, cuda, worker]
              args:
                - $(DASK_SCHEDULER_ADDRESS)
                - --local-directory=/tmp
                - --memory-limit=14GiB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
                - --worker-class=gpuflow.runtime.GpuWorker
              env:
                - *config-folder
                - *address
                # dask-cuda would ask NVML what it refuses under MIG. GpuWorker does its part.
                - {name: DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC, value: "1"}
                # A pod sees all the cores of its node. Keep this equal to the request below.
                - {name: NUMBA_NUM_THREADS, value: "4"}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - *config-mount
                - *data-mount
                - {name: scratch, mountPath: /tmp}
          volumes:
            - *config
            - *data
            - {name: scratch, emptyDir: {}}
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: scheduler
              image: *image
              command: [dask, scheduler]
              # The dashboard has no password, so only kubectl port-forward reaches it.
              args: [--protocol=tls, --port=8786, "--dashboard-address=127.0.0.1:8787"]
              env: *environment
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
              resources:
                requests: {cpu: "1", memory: 2Gi}
              volumeMounts: [*config-mount]
          volumes: [*config]
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: gpuflow
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
