apiVersion: v1
kind: Service
metadata:
  name: dropserve
spec:
  selector: { app.kubernetes.io/name: dropserve }
  ports:
    - { name: http, port: 3000, targetPort: http }
