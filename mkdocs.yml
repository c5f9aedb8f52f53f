site_name: xkern
site_dir: .cache/site
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Attention: [splitting.md, decoding.md, sparse.md, backends.md]
  - Whole models: [transformers.md, diffusers.md, own-model.md, flax.md]
  - Many ranks: [ranks.md, quantized.md]
  - Look up: [trouble.md, api.md, reference.md, performance.md, migrating.md]
  - Maintainers: [architecture.md, adding-a-kernel.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options: {show_source: false, show_overloads: false, show_root_toc_entry: false, heading_level: 3}
