apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
images:
  # Where you pushed the image.
  - { name: dropserve, newName: registry.example.com/dropserve, newTag: 0.1.0 }
