site_name: seqbatch
site_description: Fast, exact batching of variable-length samples for PyTorch
docs_dir: build/pages  # which docs/gather.py fills
site_dir: build/site
use_directory_urls: false
not_in_nav: examples/*
extra_css: [wide.css]

theme:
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
            extensions: ["docs/gather.py:UnpackOptions"]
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
  - Guides:
      - Collate samples: collating.md
      - Batch by length: sampling.md
      - Keep the accuracy of shuffling: accuracy.md
      - Choose a bucket size: bucket-size.md
      - Get the same answers in any batch: same-answers.md
      - Run an LSTM, GRU or RNN: recurrent.md
      - Run inference: inference.md
      - Save and resume: resuming.md
      - Deploy a model: deploying.md
  - For your data:
      - Audio: audio.md
      - Manifests and tables: manifests.md
      - Time series: time-series.md
      - Long sequences: long-sequences.md
      - Streams: streams.md
      - Unbalanced classes or costs: weights.md
  - For your set-up:
      - transformers: transformers.md
      - Several processes: distributed.md
      - A GPU: gpu.md
  - Look up:
      - Reference: api.md
      - Fix an error: errors.md
      - The command: command.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Beside its peers: peers.md
      - Stored formats: formats.md
      - Changelog: CHANGELOG.md
      - A map of the code: code.md
