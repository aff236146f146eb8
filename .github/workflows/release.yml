# Builds the wheel and keeps it as an artifact of the run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: pytorch/manylinux2_28-builder:cuda13.0
    timeout-minutes: 180
    env:
      CUDA_HOME: /usr/local/cuda
      # auditwheel fails if the wheel needs a newer system than this.
      AUDITWHEEL_PLAT: manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make wheel PYTHON=/opt/python/cp312-cp312/bin/python
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  # On another system, without the checkout or a GPU.
  check:
    needs: wheel
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: |
          python3 -m venv env
          env/bin/pip install --no-cache-dir "$(echo turnout-*.whl)[gguf]"
          env/bin/turnout info --check
          env/bin/turnout bench --tokens 8
