apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu]
patches:
  - target: { kind: Deployment, name: dropserve }
    patch: |
      - { op: replace, path: /spec/template/spec/containers/0/args/1, value: cpu }
      - { op: replace, path: /spec/template/spec/containers/0/resources/requests/cpu, value: "2" }
      - { op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu }
      - { op: remove, path: /spec/template/spec/tolerations }
