site_name: flax-xla-ops
site_dir: build/site
theme: readthedocs
nav:
  - index.md
  - Guides:
      - layers.md
      - keras.md
      - accelerate.md
      - sharding.md
      - tensorflow.md
  - Training:
      - training.md
      - models.md
      - data.md
  - Background:
      - ops.md
      - convolution.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/ops.md
      - reference/spmd.md
      - reference/xla.md
      - reference/layers.md
      - reference/training.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - fenced_code
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Inherited signatures are known only at run time, where tests/test_public_api.py checks them.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: false
            show_source: false
