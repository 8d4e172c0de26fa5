apiVersion: apps/v1
kind: Deployment
metadata:
  name: dropserve
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: { app.kubernetes.io/name: dropserve }
  # Where every GPU is taken, a new pod can start only once an old one has gone.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: dropserve }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before stopping, and then the longest request.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: dropserve }
      containers:
        - name: dropserve
          image: dropserve
          # Without --threads, ONNX Runtime would start one for each of the node's cores.
          args: [--device, cuda, --threads, "2"]
          env:
            - name: DROPSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: dropserve, key: api-key }
          ports:
            - { name: http, containerPort: 3000 }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Requests still arrive until every node has heard that this pod is leaving.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: bundles, mountPath: /bundles, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: bundles
          persistentVolumeClaim: { claimName: dropserve-bundles, readOnly: true }
        - name: tmp
          emptyDir: {}
