# Checks four nodes, and then trains on them. Make the secret first:
#   kubectl create secret generic gpucheck --from-literal=token=$(openssl rand -hex 16)
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None  # headless, so that each pod gets a name
  publishNotReadyAddresses: true
  selector:
    job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed  # sets JOB_COMPLETION_INDEX, the node's rank
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      containers:
        - name: main
          image: your-image-with-gpucheck
          command:
            - sh
            - -c
            - >-
              gpucheck preflight --join --level quick &&
              torchrun --nnodes "$NNODES" --node-rank "$JOB_COMPLETION_INDEX"
              --master-addr "$MASTER_ADDR" --nproc-per-node gpu train.py
          env:
            - {name: NNODES, value: "4"}
            - {name: MASTER_ADDR, value: trainer-0.trainer}
            - name: GPUCHECK_TOKEN
              valueFrom:
                secretKeyRef: {name: gpucheck, key: token}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
