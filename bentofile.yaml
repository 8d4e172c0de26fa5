service: deploy.bento:service
description: Predictions and their uncertainty, from checked ONNX bundles.
include:
  - /bundles/*/*
  - /deploy/bento.py
  - /.python-version
  # The package, which the image installs from source.
  - /pyproject.toml
  - /README.md
  - /__init__.py
  - /errors.py
  - /py.typed
  - /cli/
  - /export/
  - /models/
  - /offline/
  - /runtime/
  - /service/
exclude:
  - /bundles/.*
  - __pycache__/
