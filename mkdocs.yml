site_name: xkern
site_dir: .cache/site
exclude_docs: "*.py*"
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Attention: [one-gpu.md, splitting.md, decoding.md, sparse.md, linear.md, backends.md]
  - Whole models: [transformers.md, diffusers.md, own-model.md, flax.md]
  - Many ranks: [ranks.md, quantized.md]
  - Look up: [trouble.md, api.md, reference.md, models.md, performance.md, results.md, migrating.md]
  - Maintainers: [architecture.md, adding-a-kernel.md]
