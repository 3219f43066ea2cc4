site_name: seqbatch
site_description: Fast, exact batching of variable-length samples for PyTorch
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/*
hooks: [docs/hooks.py]
extra_css: [wide.css]
watch: [README.md, examples, src]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            # The keys of **options are described too. tests/test_docstrings.py checks them.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            extensions: ["docs/hooks.py:UnpackOptions"]
            filters: ["!^_", "!^(batch_size|sampler)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Adopt it in your script: adopting.md
      - Fix an error: errors.md
  - Pad less:
      - Batch by length: sampling.md
      - Choose a bucket size: bucket-size.md
      - Keep the accuracy of shuffling: accuracy.md
      - Balance classes or cap a cost: weights.md
      - Batch a stream: streams.md
      - Collate samples: collating.md
  - Run a model:
      - Run an LSTM, GRU or RNN: recurrent.md
      - Get the same answers in any batch: same-answers.md
      - Run inference: inference.md
      - Deploy a model: deploying.md
      - Model time series from a table: time-series.md
      - Work with long sequences: long-sequences.md
      - Fine-tune with transformers: transformers.md
      - Fit memory, compile, use a GPU: gpu.md
      - Distribute and resume: distributed.md
  - Load data:
      - Load audio: audio.md
      - Read manifests and tables: manifests.md
  - Look up:
      - Reference: api.md
      - The command: command.md
      - Limits: limits.md
      - Stored formats: formats.md
      - Changelog: CHANGELOG.md
      - Benchmarks: benchmarks.md
      - A map of the code: code.md
