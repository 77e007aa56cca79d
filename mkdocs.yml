site_name: refflow
site_description: PyTorch's semantics as readable NumPy, with C and CUDA kernels held to that text
site_dir: build/site
hooks: [scripts/docs_site/hooks.py]
watch: [refflow, README.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [site.css]

plugins:
  - search:
      separator: '[\s\-.,()]+'

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

not_in_nav: |
  /ops/*
  /source/*

nav:
  - Home: index.md
  - How to:
      - how-to/check-a-framework.md
      - how-to/test-a-kernel.md
      - how-to/golden-files.md
      - how-to/move-a-script.md
      - how-to/use-a-gpu.md
      - how-to/several-processes.md
  - How a framework works:
      - guide/views.md
      - guide/promotion.md
      - guide/op.md
      - guide/dispatch.md
      - guide/autograd.md
      - guide/rounding.md
      - guide/convolution.md
      - guide/cuda.md
      - guide/graphs.md
      - guide/modes.md
  - The framework:
      - ops/index.md
      - dtypes.md
      - training.md
      - autograd.md
      - func.md
      - sparse.md
      - checkpoints.md
      - compat.md
      - interop.md
      - graphs.md
      - distributed.md
      - onnx.md
      - fast-backend.md
      - cuda.md
      - profiler.md
      - performance.md
      - absent.md
      - differences.md
      - accuracy.md
  - The oracle:
      - oracle.md
      - findings.md
      - adapters.md
      - kernels.md
      - compare.md
      - bounds.md
      - golden.md
      - porting.md
  - The project:
      - architecture.md
      - glossary.md
      - contributing.md
