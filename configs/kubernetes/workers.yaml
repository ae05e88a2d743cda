# Needs the secret zmr-worker: kubectl create secret generic zmr-worker --from-file keys/worker.key
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  # Inputs and outputs, which every worker must mount. With S3 or HDFS, remove it and its mount.
  name: zmr-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zmr-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app: zmr-worker}
  template:
    metadata:
      labels: {app: zmr-worker}
    spec:
      automountServiceAccountToken: false
      # Service links would define ZMR_* variables, which zmr reads as settings.
      enableServiceLinks: false
      # Must exceed the worker's `drain` timeout.
      terminationGracePeriodSeconds: 45
      # Lets the pod's PID 1 reap the orphaned processes of job code.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example/zmr:latest
          command: [zmr-worker]
          args:
            - --key=/etc/zmr/worker.key
            - --master=zmr-master:7070
            - --listen=0.0.0.0:7072
            - --scratch=/scratch
          env:
            - name: ZMR_HOST
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: shuffle, containerPort: 7072}
          # The worker derives its slot count and memory limit from these limits.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/zmr, readOnly: true}
            - {name: scratch, mountPath: /scratch}
            - {name: data, mountPath: /data}
      volumes:
        - name: key
          secret: {secretName: zmr-worker, defaultMode: 288}  # 0440
        - name: scratch
          emptyDir: {}
        - name: data
          persistentVolumeClaim: {claimName: zmr-data}
