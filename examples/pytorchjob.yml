# Checks four nodes, and then trains on them. The training operator sets each node's rank, the
# number of nodes and the leader. Make the secret first:
#   kubectl create secret generic gpucheck --from-literal=token=$(openssl rand -hex 16)
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: trainer
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: your-image-with-gpucheck
              command: [sh, -c, gpucheck preflight --join --level quick && torchrun train.py]
              env:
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
    Worker:
      replicas: 3
      restartPolicy: Never
      template: *pod
