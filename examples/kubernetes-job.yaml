# Four pods of one worker each, meeting through torchrun. Put in your own image, with jagline installed, and a
# ReadWriteMany volume that holds the data and the run. When a pod fails they all restart, and the run resumes.
apiVersion: v1
kind: Service
metadata:
  name: jagline
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: jagline
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jagline
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20
  template:
    spec:
      subdomain: jagline
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: train
          image: your-image
          command:
            - torchrun
            - --nnodes=4
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=jagline-0.jagline
            - --shutdown-timeout=110  # or torchrun kills the workers 30 s into their save; torch 2.11 lacks this flag
            - --module
            - jagline
          args: [train, ctr, --train=/shared/train.tsv.gz, --valid=/shared/valid.tsv.gz, --out=/shared/run, --exact]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: JAGLINE_CACHE
              value: /shared/cache
          resources:
            requests:
              cpu: "1"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - name: shared
              mountPath: /shared
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: your-volume
