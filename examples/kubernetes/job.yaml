# Trains on two pods, through evictions. It needs Kubernetes 1.31, an image with Outlast and the
# script in it, and the token:
#
#     kubectl create secret generic gpt-token --from-literal=token="$(openssl rand -hex 32)"
#     kubectl apply -f examples/kubernetes/job.yaml
apiVersion: v1
kind: Service
metadata:
  name: gpt
spec:
  clusterIP: None  # Headless: each pod gets a name, such as gpt-0.gpt.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: gpt
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpt-runs
spec:
  accessModes: [ReadWriteMany]  # Name a storageClassName that offers it.
  resources:
    requests:
      storage: 100Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 2  # These two, and --nnodes, are the number of pods.
  parallelism: 2
  backoffLimit: 4  # Counts pods. When the run fails, all of them do.
  podReplacementPolicy: Failed  # A pod is replaced once it has saved and gone.
  podFailurePolicy:
    rules:
      - action: Ignore  # Stopped with work left: start it again.
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore  # Evicted or preempted, and killed before it could say so.
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: FailJob  # Bad usage: another try would do no better.
        onExitCodes: {containerName: train, operator: In, values: [2]}
  template:
    spec:
      subdomain: gpt  # The Service.
      restartPolicy: Never
      terminationGracePeriodSeconds: 600  # Longer than --shutdown-timeout.
      containers:
        - name: train
          image: registry.example.com/gpt:1
          command:
            - outlast
            - run
            - --nnodes=2
            - --nproc-per-node=1  # The pod's GPUs.
            - --run-dir=/mnt/runs/gpt
            - --shutdown-timeout=9m
            - --join-timeout=1h  # How long a replacement may take to be scheduled.
          args: [examples/gpt.py, --steps=100000]
          env:
            - name: OUTLAST_TOKEN
              valueFrom:
                secretKeyRef: {name: gpt-token, key: token}
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: runs, mountPath: /mnt/runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: gpt-runs}
        - name: shared-memory  # For NCCL and for loader processes.
          emptyDir: {medium: Memory}
