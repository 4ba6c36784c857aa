# Two pods of one job, with eight GPUs each: kubectl apply -f kubernetes.yaml
# Set the image, which needs Meshwright, jax[cuda13,k8s] and train.py, and the volume claim, which
# must be ReadWriteMany. Or give train.py a gs:// or s3:// address, and drop the claim.
# This manifest has not been applied to a cluster: see docs/clusters.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: meshwright
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod fails, the other follows. Both are replaced, and the run resumes.
  backoffLimit: 20
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app: meshwright
    spec:
      subdomain: meshwright
      serviceAccountName: meshwright
      restartPolicy: Never
      # The time from SIGTERM to SIGKILL: enough for one step and one save.
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: your-image
          command: ["python", "train.py", "/checkpoints/run"]
          resources:
            # Fit these to your nodes. The memory must hold /dev/shm, and during a save a copy
            # of the weights and the optimizer state that the pod's GPUs have.
            requests:
              cpu: "64"
              memory: 700Gi
              nvidia.com/gpu: 8
            limits:
              memory: 700Gi
              nvidia.com/gpu: 8
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # NCCL and data workers need more than the 64 MB that a container has by default.
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
        - name: checkpoints
          persistentVolumeClaim:
            claimName: your-claim
---
# Gives the first pod, which runs the coordinator, a name that the others can look up.
apiVersion: v1
kind: Service
metadata:
  name: meshwright
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: meshwright
---
# The job's ports have no authentication, so only its own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meshwright
spec:
  podSelector:
    matchLabels:
      app: meshwright
  policyTypes: ["Ingress"]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: meshwright
---
# JAX reads the pod and its job to find the coordinator and the number of processes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meshwright
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meshwright
rules:
  - apiGroups: [""]
    resources: ["pods", "services"]
    verbs: ["get", "list"]
  - apiGroups: ["batch"]
    resources: ["jobs"]
    verbs: ["get"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meshwright
subjects:
  - kind: ServiceAccount
    name: meshwright
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: meshwright
