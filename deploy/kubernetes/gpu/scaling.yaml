apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dropserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: dropserve }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dropserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: dropserve }
