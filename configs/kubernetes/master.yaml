# Needs the secret zmr-master: kubectl create secret generic zmr-master --from-file keys/master.key
apiVersion: v1
kind: Service
metadata:
  name: zmr-master
spec:
  selector: {app: zmr-master}
  ports:
    - {name: control, port: 7070}
    - {name: updates, port: 7071}
    - {name: page, port: 7080}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zmr-master-state
spec:
  accessModes: [ReadWriteOnce]
  # Twice the code-memory setting, for the database and its journal, and the job history.
  resources:
    requests: {storage: 5Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zmr-master
spec:
  # A cluster has one master, also during an update.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: zmr-master}
  template:
    metadata:
      labels: {app: zmr-master}
    spec:
      automountServiceAccountToken: false
      # Service links would define ZMR_* variables, which zmr reads as settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: master
          image: registry.example/zmr:latest
          command: [zmr-master]
          args:
            - --key=/etc/zmr/master.key
            - --listen=0.0.0.0:7070
            - --updates-port=7071
            - --state-directory=/var/lib/zmr/state
            # Exposed to the pod network, for probes and Prometheus. All paths except /health require the token.
            - --page-listen=0.0.0.0:7080
          ports:
            - {name: control, containerPort: 7070}
            - {name: updates, containerPort: 7071}
            - {name: page, containerPort: 7080}
          startupProbe:
            httpGet: {path: /health, port: page}
            periodSeconds: 2
            failureThreshold: 60
          # A high failure threshold, because a restart interrupts the running tasks.
          livenessProbe:
            httpGet: {path: /health, port: page}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/zmr, readOnly: true}
            - {name: state, mountPath: /var/lib/zmr}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: zmr-master-state}
        - name: key
          secret: {secretName: zmr-master, defaultMode: 288}  # 0440
